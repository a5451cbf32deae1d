"""What a finished run keeps about itself, beside its weights."""

from contextlib import suppress
from pathlib import Path

import torch

from pipeline.data.splits import Located, Splits
from pipeline.errors import PipelineError
from pipeline.inference import familiarity
from pipeline.inference.card import write_card
from pipeline.inference.evaluation import Evaluation, evaluate_on
from pipeline.inference.predictor import TrainedRun
from pipeline.runs.folder import CARD, is_part, open_run
from pipeline.system.console import silenced


def describe_trained(path: Path, splits: Splits, device: torch.device) -> None:
    """A run of `train` or `finetune`, which learnt what is familiar before its first step."""
    if is_part(path):
        return
    run, held = open_run(path), splits.validation
    with suppress(PipelineError):
        if run.own(CARD)[1]:
            return
    with silenced(keep_progress=True):
        model = TrainedRun(run, device, trust_code=True)
        done = evaluate_on(run, model, splits.data, held, [splits.store]) if held else None
    write_card(model, splits.training, done)


def describe_fitted(done: Evaluation, question_only: float, training: Located) -> None:
    """`done` has the run's held-out answers, and `training` all that any member was trained on."""
    frozen, store = done.model.frozen[0], done.stores[0]
    encoder = familiarity.encoder_of(frozen.manifest.identity, frozen.manifest.model)
    with silenced(keep_progress=True):
        familiarity.learn(
            done.run.path, training, store, encoder, frozen.vocabulary, frozen.sentences
        )
    write_card(done.model, training, done, question_only)
