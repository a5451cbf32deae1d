"""A run's answers to a split, for `eval`, `report` and `ablate`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pipeline.questions.discovery import find_data
from pipeline.questions.matching import ImageMatcher
from pipeline.questions.table import Split
from pipeline.runs.examples import Examples, Images
from pipeline.runs.folder import RESTORE, TRAINED_ON, Run
from pipeline.runs.predictor import TrainedRun
from pipeline.runs.provenance import fingerprints
from pipeline.runs.weights import check_store
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say
from pipeline.system.tensors import load_tensors


@dataclass(frozen=True)
class Evaluation:
    model: TrainedRun
    split: Split
    store: FeatureStore
    examples: Examples
    answers: list[str]
    trained_on: int  # how many of the questions the run saw in training


def evaluate_run(
    run: Run, split_name: str, data: Path | None, features: str | None, device: torch.device
) -> Evaluation:
    store = FeatureStore.open(features or run.store)
    check_store(run, store)
    split = find_data(run.data_unless(data), store.folders()).read(split_name)
    images = Images.find(split.table, store, ImageMatcher(store.index))
    seen = load_tensors(run.path / TRAINED_ON, RESTORE)[0]["fingerprints"].numpy()
    trained_on = int(np.isin(fingerprints(split.table, images), seen).sum())
    if trained_on:
        say(
            f"WARNING: {run.path} was TRAINED ON {trained_on:,} of the {len(split):,} questions of "
            f"'{split.name}'. Its score on those measures memory, not accuracy on new questions."
        )
    model = TrainedRun(run, device)
    features_from = store if model.network.uses_image else None
    examples = Examples(split.table, images, model.vocabulary, features_from)
    return Evaluation(model, split, store, examples, model.predict(examples), trained_on)
