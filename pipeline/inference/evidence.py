"""Which parts of a picture an answer rests on: each is covered in turn, and the question is asked
again. That needs nothing of a model's insides, and so holds for any model and for a sum of several.
"""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference.arguments import Question
from pipeline.inference.encoding import Features
from pipeline.pictures.decoding import Job

if TYPE_CHECKING:
    from pipeline.inference.predictor import TrainedRun

SIDE = 4  # of the grid of parts. Each part costs one pass through the encoders.
OVERLAP = 0.2  # of a part, on each side, or a thing that lies across two would never be covered


def as_seen(picture: Image.Image, specs: Sequence[Extraction]) -> Image.Image:
    """At the size of the encoder that sees the most."""
    spec = max(specs, key=lambda one: one.size)
    return picture.resize((spec.size, spec.size), Image.Resampling[spec.resampling.upper()])


def covered_copies(picture: Image.Image) -> list[Job]:
    """The picture itself, and then with each part covered, row by row.

    The cover has the median colour. Grey on a scan's black margin would be a new object.
    """
    colour = tuple(np.median(np.asarray(picture), (0, 1)).astype(int).tolist())
    part, copies = np.tile(picture.size, 2) / SIDE, [picture]
    for y, x in product(range(SIDE), repeat=2):
        box = part * (x - OVERLAP, y - OVERLAP, x + 1 + OVERLAP, y + 1 + OVERLAP)
        copies.append(picture.copy())
        copies[-1].paste(colour, tuple(box.round().astype(int).tolist()))
    return [Job("given", copy) for copy in copies]


def encoded(model: TrainedRun, jobs: Sequence[Job]) -> list[Features]:
    found = [*model.encode(jobs)]
    if reasons := [one for one in found if isinstance(one, str)]:
        raise PipelineError(f"Cannot use the image: {reasons[0]}.")
    return [one for one in found if not isinstance(one, str)]


def chances(
    model: TrainedRun, pictures: Sequence[Features], question: Question, answer: str
) -> list[float]:
    """The probability of one answer on each picture."""
    every = len(question.choices or model.vocabulary.answers)
    return [
        next(one.probability for one in explained.answers if one.answer == answer)
        for explained in model.answer([(features, question) for features in pictures], every)
    ]


def drops(probabilities: Sequence[float]) -> NDArray:
    """From those on `covered_copies`: (SIDE, SIDE), how far covering each part lowers it."""
    return (probabilities[0] - np.array(probabilities[1:])).clip(0).reshape(SIDE, SIDE)


def shares(evidence: NDArray) -> NDArray:
    """Summing to 1, as attention does."""
    return (evidence + 1e-12) / (evidence + 1e-12).sum()
