"""Starting a run folder, or checking and mending one that is to be continued."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from pipeline.data.splits import Splits
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, differences, examples
from pipeline.runs.folder import (
    BEST,
    CANDIDATES,
    LAST,
    METRICS,
    Run,
    is_run,
    read_manifest,
    write_manifest,
)
from pipeline.runs.manifest import Division, Link, Manifest, Tuning
from pipeline.runs.weights import check_store
from pipeline.settings import DEFAULTS, DERIVED, FREE, Asked, ModelSettings, Recipe, flat
from pipeline.system.console import doing
from pipeline.system.tensors import Tensors, tensors_hash
from pipeline.training.fixed_files import FixedFiles


class Job(NamedTuple):
    """One run to train. `resnet` is the whole of it, for `finetune`."""

    path: Path
    asked: Asked
    splits: Splits
    tuning: Tuning | None = None
    resnet: Tensors | None = None
    like: Path | None = None  # a fellow member of `fit`, whose fixed files serve this one too


def existing(path: Path) -> Run | None:
    """The run that a command would continue."""
    if not is_run(path):
        if found := [name for name in (BEST, LAST, METRICS) if (path / name).exists()]:
            raise PipelineError(
                f"{path} holds {examples(found)} but no run.json. Restore that from a copy, delete "
                "the folder, or choose another --run."
            )
        if not (path / CANDIDATES).is_dir():
            return None
    elif isinstance(read_manifest(path), Manifest):
        return Run(path)
    raise PipelineError(f"{path} is a run of `pipeline fit`. Use that, or choose another --run.")


def check_settings(path: Path, asked: Asked, tuning: Tuning | None) -> None:
    """Refuse to continue a run as something that it is not."""
    if (run := existing(path)) is None:
        return
    manifest = run.manifest
    if (tuning is None) != (manifest.tuning is None):
        made_by = "train" if manifest.tuning is None else "finetune"
        raise PipelineError(
            f"{path} is a run of `pipeline {made_by}`. Use that command, or choose another --run."
        )
    if changed := changed_settings(run, asked, tuning):
        raise other_settings(path, changed)


def changed_settings(run: Run, asked: Asked, tuning: Tuning | None = None) -> str:
    """A line for each setting that would make it another run."""
    manifest = run.manifest
    has = flat(manifest.model, manifest.recipe, manifest.tuning)
    # A setting that was given then and is left out now asks for its default.
    dropped = {key: "auto" if key in DERIVED else DEFAULTS.get(key) for key in manifest.requested}
    if has["model"] == "relation":  # as it is by default, on the stores of earlier releases
        dropped.pop("model", None)
    wanted = has | dropped | asked.given | flat(tuning) | {key: has[key] for key in FREE}
    return differences(has, wanted)


def other_settings(path: Path, changed: str) -> PipelineError:
    return PipelineError(
        f"The run {path} has other settings:{changed}\n"
        "Repeat its settings to continue it, or choose another --run."
    )


def division_for(path: Path, wanted: Division) -> Division:
    """A run keeps the splits that it began with."""
    if (run := existing(path)) is None:
        return wanted
    has = run.manifest.division
    if (has.fold, has.folds) != (wanted.fold, wanted.folds):
        raise other_settings(path, differences({"folds": has.folds}, {"folds": wanted.folds}))
    return replace(has, skip_missing=has.skip_missing or wanted.skip_missing)


def check_data(run: Run, splits: Splits) -> None:
    check_store(run, splits.store)
    if run.manifest.data_hash != splits.digest():
        has, data = run.manifest, splits.data
        changed = {
            "--answer-keys": data.asked_keys not in (None, has.answer_keys),
            "--splits": data.split_values != has.split_values,
            "--answer-map": data.answer_map != has.answer_map,
        }
        if options := [option for option, differs in changed.items() if differs]:
            raise PipelineError(
                f"The run {run.path} was not trained with this {options[0]}. Leave it out to "
                "continue the run, or choose another --run."
            )
        names = [*splits.trained_names, *["val"] * splits.data.has("val")]
        if run.manifest.training_hash == splits.digest(with_val=False):
            names = ["val"] if splits.chooses_on_val else names
        elif run.manifest.training_hash and not splits.division.folds:
            names = splits.trained_names or names
        files = dict.fromkeys(str(s.path) for name in names for s in splits.data.files(name))
        raise PipelineError(
            f"The run {run.path} was trained on other data: the questions, answers or images of "
            f"{examples(files)} have changed. Restore them, or choose another --run."
        )


def resume(job: Job, device: torch.device) -> None:
    run = Run(job.path)
    manifest, given = run.manifest, job.asked.given
    check_data(run, job.splits)
    FixedFiles(job.path, manifest.model, manifest.recipe, job.splits, device).mend(run, job.resnet)
    free = {key: given[key] for key in FREE if key in given}
    if "epochs" in free:
        free.setdefault("patience", 0)
    manifest = replace(manifest, recipe=replace(manifest.recipe, **free), **_places(job))
    has, stored = manifest.identity, job.splits.store.identity
    if isinstance(has, Extraction) and isinstance(stored, Extraction):
        # The store has since had its first deep pictures, and `ask` must treat such ones alike.
        settled = replace(has, range=has.range or stored.range, window=has.window or stored.window)
        manifest = replace(manifest, identity=settled)
    if manifest != run.manifest:
        write_manifest(job.path, manifest)


@doing("Preparing a model")
def start(job: Job, model: ModelSettings, recipe: Recipe, device: torch.device) -> None:
    """run.json comes last: until it exists, there is no run."""
    identity, asked = job.splits.store.identity, job.asked
    backbone = tensors_hash(job.resnet) if job.resnet else getattr(identity, "weights", None)
    manifest = Manifest(
        model=model,
        recipe=recipe,
        tuning=job.tuning,
        requested=sorted(asked.given.keys() - flat(job.tuning).keys()),
        rule_forced="rule" in asked.given.keys() - asked.loose,
        identity=identity,
        backbone_hash=backbone if model.image else None,
        data_hash=job.splits.digest(),
        training_hash=job.splits.digest(with_val=False),
        **FixedFiles(job.path, model, recipe, job.splits, device).write(job.resnet, job.like),
        **_places(job),
    )
    write_manifest(job.path, manifest)


def _places(job: Job) -> dict[str, Any]:
    data, store = job.splits.data, job.splits.store.path
    return {
        "data": [(split, Link.to(path, job.path)) for split, path in data.given],
        "columns": data.settled_columns,
        "answer_keys": data.answer_keys,
        "split_values": data.split_values,
        "answer_map": data.answer_map,
        "division": job.splits.division,
        "store": store if "://" in store else Link.to(Path(store), job.path),
    }
