"""`train` and `finetune`, for the commands and for Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.extraction.request import Request
from pipeline.settings import gather
from pipeline.system.devices import borrowed
from pipeline.system.places import DEFAULT_RUN
from pipeline.training.distributed import joined
from pipeline.training.finetune import tuning_job
from pipeline.training.folds import train_folds
from pipeline.training.train import DataOptions, train_job, training_job

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | Iterable[str] | None


def train(
    features: PathLike | None = None,
    *,
    run: PathLike = DEFAULT_RUN,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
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
    asked = gather(preset, config, settings, epochs=epochs, seed=seed)
    options, store = DataOptions(data, columns, skip_missing), os.fspath(features or "")
    with borrowed(), joined(device) as ranks:
        if folds is not None:
            return train_folds(Path(run), asked, options, store, folds, ranks)
        return train_job(training_job(Path(run), asked, options, store), ranks)


def finetune(
    images: PathLike,
    *,
    run: PathLike = "runs/attention",
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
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
    named = {"blocks": blocks, "modulation": modulation, "epochs": epochs, "seed": seed}
    asked = gather(preset, config, settings, **named)
    options, request = DataOptions(data, columns, skip_missing), Request.of(encoder, preset)
    with borrowed(), joined(device) as ranks:
        return train_job(tuning_job(Path(run), asked, options, Path(images), request, ranks), ranks)
