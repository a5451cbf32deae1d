"""`train` and `finetune`, for the commands and for Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.data.options import DataOptions
from pipeline.errors import PipelineError
from pipeline.extraction.request import Request
from pipeline.questions.formats.memory import saved_rows
from pipeline.runs.record import command_line, keep_record
from pipeline.settings import gather
from pipeline.system.devices import borrowed
from pipeline.system.places import DEFAULT_RUN
from pipeline.training.distributed import Ranks, joined
from pipeline.training.finetune import tuning_job
from pipeline.training.folds import train_folds
from pipeline.training.start import Job
from pipeline.training.train import train_job, training_job

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | Iterable[str] | None


def train(
    features: PathLike | None = None,
    *,
    run: PathLike = DEFAULT_RUN,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: PathLike | Mapping[str, str] | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    epochs: int | None = None,
    seed: int | None = None,
    folds: int | None = None,
    skip_missing: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Train a model on cached features, or continue its run. Returns what `--json` prints."""
    command = command_line("train", locals())
    asked = gather(preset, config, settings, epochs=epochs, seed=seed)
    store = os.fspath(features or "")
    with saved_rows(data, columns, Path(run)) as rows, borrowed(), joined(device) as ranks:
        options = DataOptions(rows.data, columns, skip_missing, answer_keys, splits, answer_map)
        if folds is not None:
            return train_folds(Path(run), asked, options, store, folds, ranks)
        return _trained(training_job(Path(run), asked, options, store), ranks, command)


def finetune(
    images: PathLike | None = None,
    *,
    run: PathLike = "runs/attention",
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: PathLike | Mapping[str, str] | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    blocks: str | None = None,
    modulation: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    skip_missing: bool = False,
    device: str = "auto",
    **encoder: Any,
) -> dict[str, Any]:
    """Train self-attention inside a ResNet. `encoder` takes `extract`'s options."""
    command = command_line("finetune", {**locals(), **encoder, "encoder": None})
    named = {"blocks": blocks, "modulation": modulation, "epochs": epochs, "seed": seed}
    asked = gather(preset, config, settings, **named)
    request, path = Request.of(encoder, preset), Path(run)
    with saved_rows(data, columns, path, not images) as rows, borrowed(), joined(device) as ranks:
        if not (folder := images or rows.pictures):
            raise PipelineError("Give images= the pictures' folder: data= holds no pictures.")
        options = DataOptions(rows.data, columns, skip_missing, answer_keys, splits, answer_map)
        job = tuning_job(path, asked, options, Path(folder), request, ranks)
        return _trained(job, ranks, command)


def _trained(job: Job, ranks: Ranks, command: str) -> dict[str, Any]:
    result = train_job(job, ranks)
    if ranks.leads:
        keep_record(job.path, command)
    return result
