"""The same model without the picture: what a run must beat for the picture to have counted."""

from pathlib import Path

import torch

from pipeline.data.options import DataOptions
from pipeline.data.splits import Splits
from pipeline.runs.folder import QUESTION_ONLY, Run, SavedModel, is_run
from pipeline.settings import FIELDS, MODELS, Asked, flat
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say, silenced
from pipeline.training.distributed import Ranks
from pipeline.training.start import Job, check_data
from pipeline.training.train import train_job


def blind(asked: Asked) -> Asked:
    """A user's own model need not be able to do without the picture, so ours stands in."""
    given = {key: value for key, value in asked.given.items() if key in FIELDS}
    if given.get("model") not in MODELS:
        given["model"] = "relation"
    return Asked(given | {"image": False, "prior": False}).loosened()


def question_only(
    saved: SavedModel[Run], device: torch.device, store: FeatureStore | None = None
) -> Path:
    """It is trained once, into the run's folder. That needs the run's own data and store."""
    run, manifest, path = saved.first, saved.first.manifest, saved.path / QUESTION_ONLY
    if saved.question_only is not None:
        return saved.question_only
    if is_run(path) and Run(path).is_finished():
        return path
    has = flat(manifest.model, manifest.recipe)
    # It stops by its own val score, so that it is as strong as it can be.
    kept = {*manifest.requested, "model"} - {"epochs", "patience"}
    loose = set() if manifest.rule_forced else {"rule"}
    asked = blind(Asked({key: has[key] for key in kept if key in has}))
    asked = Asked(asked.values, asked.loose - {"rule"} | loose)
    store = store or run.open_store()
    say(f"Training the same model without the picture, to compare with, into {path}.")
    with silenced(keep_progress=True):
        data = DataOptions().find(run, store.folders())
        splits = Splits(data, store, manifest.recipe.splits, manifest.division)
        check_data(run, splits)
        train_job(Job(path, asked, splits), Ranks(device))
    return path
