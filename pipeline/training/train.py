"""One run, from what was asked to its result."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from pipeline.data.options import DataOptions
from pipeline.data.splits import Splits
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.questions.dataset import DataSet
from pipeline.runs.folder import Run
from pipeline.runs.manifest import Division
from pipeline.runs.trust import remember
from pipeline.runs.weights import feature_shape
from pipeline.settings import Asked, AttentionSettings, ModelSettings, Recipe
from pipeline.store.reader import FeatureStore
from pipeline.system.console import doing, say
from pipeline.system.devices import has_bf16
from pipeline.system.files import locked
from pipeline.system.places import DEFAULT_STORE
from pipeline.text.word_vectors import check_source
from pipeline.training import start
from pipeline.training.attention_report import describe_attention
from pipeline.training.defaults import Facts, resolve
from pipeline.training.description import describe_trained
from pipeline.training.distributed import Ranks
from pipeline.training.loop import Trainer
from pipeline.training.messages import describe_splits, note_other_features
from pipeline.training.start import Job


def training_job(
    path: Path,
    asked: Asked,
    options: DataOptions,
    features: str | None,
    fold: tuple[int, int] = (0, 0),
) -> Job:
    if misplaced := [key for key in AttentionSettings.__struct_fields__ if key in asked.given]:
        raise PipelineError(
            f"The setting '{misplaced[0]}' puts self-attention inside the ResNet. Use this preset "
            "or setting with `pipeline finetune --images DIR`."
        )
    start.check_settings(path, asked, None)
    run = start.existing(path)
    store = (
        run.open_store() if run and not features else FeatureStore.open(features or DEFAULT_STORE)
    )
    return job_on(
        path, asked, options.find(run, store.folders()), store, options.skip_missing, fold
    )


def job_on(
    path: Path,
    asked: Asked,
    data: DataSet,
    store: FeatureStore,
    skip_missing: bool,
    fold: tuple[int, int] = (0, 0),
) -> Job:
    """`fold` is the one to leave out, from 1, and how many there are."""
    division = start.division_for(path, Division("content", *fold, skip_missing))
    return Job(path, asked, Splits(data, store, asked.recipe.splits, division))


@doing("Checking the data")
def check_job(job: Job, device: torch.device) -> tuple[ModelSettings, Recipe]:
    """Raise whatever would stop it before its first step, and write nothing."""
    start.check_settings(job.path, job.asked, job.tuning)
    if run := start.existing(job.path):
        start.check_data(run, job.splits)
        return run.manifest.model, run.manifest.recipe
    identity, questions = job.splits.store.identity, len(job.splits.training.split)
    job.splits.digest()  # reads val too
    grid = feature_shape(identity, job.tuning)[1]
    facts = Facts(
        questions,
        math.prod(grid) if grid else identity.locations,
        through_backbone=job.tuning is not None,
        pretrained=isinstance(identity, Extraction) and not identity.is_cut,
        knows_text=isinstance(identity, Extraction) and identity.text is not None,
        precision="bf16" if has_bf16(device) else "fp32",
    )
    model, recipe = resolve(job.asked, facts)
    check_source(recipe.word_vectors)
    return model, recipe


@contextmanager
def opened(job: Job, ranks: Ranks) -> Iterator[tuple[Trainer, dict[str, Any]]]:
    """The job's run, locked and ready for its next step, with `describe_splits`' counts."""
    model, recipe = check_job(job, ranks.device)
    if recipe.precision == "bf16" and not has_bf16(ranks.device):
        say("This device has no native bfloat16, so the arithmetic is float32.")
    if job.asked.preset and job.tuning is None:
        note_other_features(job.splits.store.identity, job.asked.preset)
    leaks = describe_splits(job.splits)
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())

        def open_run() -> None:
            stack.enter_context(locked(job.path))
            start.check_settings(job.path, job.asked, job.tuning)  # now that it cannot change
            if start.existing(job.path):
                start.resume(job, ranks.device)
            else:
                start.start(job, model, recipe, ranks.device)
            remember(job.path, model.model)

        ranks.on_leader(open_run)
        yield Trainer(Run(job.path), job.splits, ranks), leaks


def train_job(job: Job, ranks: Ranks) -> dict[str, Any]:
    with opened(job, ranks) as (trainer, leaks):
        position = trainer.train()
        ranks.on_leader(lambda: describe_trained(job.path, job.splits, ranks.device))
    result = {"run": str(job.path), "epochs": position.history, "best_epoch": position.best_epoch}
    if job.tuning is not None and ranks.leads:
        with torch.no_grad():
            result |= describe_attention(trainer)
    answer_map = job.splits.data.answer_map
    return result | leaks | {"answer_map": answer_map and answer_map.name}
