"""An encoder's own opinion of each answer, where it has a text side."""

from pipeline.encoders.defaults import BLIP
from pipeline.encoders.spec import Extraction, Identity
from pipeline.priors.answers import AnswerPrior
from pipeline.priors.interface import Prior
from pipeline.priors.likeness import LikenessPrior


def prior_class(identity: Identity) -> type[Prior]:
    """The kind of prior that these features have, if they have a text side."""
    answers = isinstance(identity, Extraction) and identity.backbone == BLIP
    return AnswerPrior if answers else LikenessPrior
