"""Everything before the first step: reading the data, and starting or checking the run folder."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch

from pipeline.errors import PipelineError, differences, examples
from pipeline.questions.dataset import DataSet
from pipeline.questions.matching import ImageMatcher
from pipeline.questions.table import Split, flat_answers
from pipeline.runs.examples import Images
from pipeline.runs.folder import (
    BACKBONE,
    BEST,
    FORMAT,
    LAST,
    METRICS,
    TRAINED_ON,
    VOCABULARY,
    WORD_VECTORS,
    Link,
    Manifest,
    Run,
    Tuning,
    is_run,
    write_manifest,
)
from pipeline.runs.provenance import column_hashes, fingerprints
from pipeline.runs.weights import check_store, feature_shape
from pipeline.settings import DEFAULTS, FREE, ModelSettings, Recipe, flat
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say
from pipeline.system.files import write_json
from pipeline.system.tensors import Tensors, save_tensors, tensors_hash
from pipeline.text.vocabulary import Vocabulary
from pipeline.text.word_vectors import initial_vectors
from pipeline.training.defaults import derive

MAX_RELATED = 4096


@dataclass(frozen=True)
class Questions:
    anchor: Path
    training: pa.Table
    validation: Split | None

    @classmethod
    def read(cls, data: DataSet, splits: tuple[str, ...]) -> "Questions":
        parts = [data.read(name) for name in splits]
        for part in parts:
            if not part.answered:
                raise PipelineError(
                    f"The split '{part.name}' of {data.anchor} has no answers to train on. A table "
                    "needs a column named answer or answers; VQA needs its annotations file."
                )
        validation = data.read("val") if "val" not in splits and data.has("val") else None
        if validation is None or not validation.answered:
            say("No val answers are left to choose an epoch by, so the last epoch is kept.")
            validation = None
        return cls(data.anchor, pa.concat_tables([part.table for part in parts]), validation)


@dataclass(frozen=True)
class Inputs:
    questions: Questions
    store: FeatureStore
    training_images: Images
    validation_images: Images | None

    @classmethod
    def match(cls, questions: Questions, store: FeatureStore) -> "Inputs":
        matcher, validation = ImageMatcher(store.index), questions.validation
        training = Images.find(questions.training, store, matcher)
        held = None if validation is None else Images.find(validation.table, store, matcher)
        return cls(questions, store, training, held)

    def digest(self) -> str:
        """Of the questions, answers and image contents; not of the files or the store's rows."""
        digest, validation = hashlib.sha256(), self.questions.validation
        parts = [(self.questions.training, self.training_images)]
        if validation is not None and self.validation_images is not None:
            parts.append((validation.table, self.validation_images))
        for table, images in parts:
            answers, owner = flat_answers(table)
            for array in (fingerprints(table, images), column_hashes(answers), np.bincount(owner)):
                digest.update(array.data)
        return digest.hexdigest()[:32]


def check_settings(path: Path, requested: dict[str, Any], tuning: Tuning | None) -> None:
    """Refuse to continue a run as something that it is not."""
    if not is_run(path):
        if found := [name for name in (BEST, LAST, METRICS) if (path / name).exists()]:
            raise PipelineError(
                f"{path} holds {examples(found)} but no run.json. Choose another --run."
            )
        return
    manifest = Run(path).manifest
    if (tuning is None) != (manifest.tuning is None):
        made_by = "train" if manifest.tuning is None else "finetune"
        raise PipelineError(
            f"{path} is a run of `pipeline {made_by}`. Use that command, or choose another --run."
        )
    has = flat(manifest.model, manifest.recipe, manifest.tuning)
    # A setting that was given then and is left out now asks for its default.
    wanted = has | {key: DEFAULTS[key] for key in manifest.requested} | requested | flat(tuning)
    for key, value in wanted.items():
        is_auto = value in (None, "auto")
        if key in FREE or (is_auto and key not in manifest.requested):
            wanted[key] = has[key]
        elif is_auto:
            wanted[key] = "auto"
    if changed := differences(has, wanted):
        raise other_settings(path, changed)


def other_settings(path: Path, changed: str) -> PipelineError:
    return PipelineError(
        f"The run {path} has other settings:{changed}\n"
        "Repeat its settings to continue it, or choose another --run."
    )


def resume(path: Path, requested: dict[str, Any], inputs: Inputs) -> None:
    run = Run(path)
    check_store(run, inputs.store)
    if run.manifest.data_hash != inputs.digest():
        raise PipelineError(
            f"The run {path} was trained on other data: the questions, answers or images of "
            f"{inputs.questions.anchor} have changed. Restore them, or choose another --run."
        )
    free = {key: requested[key] for key in FREE if requested.get(key) is not None}
    if "epochs" in free:
        free.setdefault("patience", 0)
    recipe = msgspec.structs.replace(run.manifest.recipe, **free)
    manifest = msgspec.structs.replace(run.manifest, recipe=recipe, **_links(path, inputs))
    if manifest != run.manifest:
        write_manifest(path, manifest)


def start(
    path: Path,
    requested: dict[str, Any],
    precision: str,
    inputs: Inputs,
    tuning: Tuning | None,
    backbone: Tensors,
) -> None:
    """Write the run's fixed files. run.json comes last: until it exists, there is no run."""
    table = inputs.questions.training
    given = {key: value for key, value in requested.items() if value not in (None, "auto")}
    settings = DEFAULTS | {"precision": precision} | given
    _, grid = feature_shape(inputs.store.identity, tuning)
    locations = math.prod(grid) if grid else inputs.store.identity.locations
    related = settings["model"] == "relation" and settings["visual_relations"] and settings["image"]
    if related and locations > MAX_RELATED:
        raise PipelineError(
            f"Visual relations compare every pair of locations, and {locations:,} are past the "
            f"limit of {MAX_RELATED:,}. Extract a later --stage or a smaller --size, or "
            "--set visual_relations=false."
        )
    settings = derive(settings, len(table), locations, tuning is not None)
    recipe = msgspec.convert(settings, Recipe)
    vocabulary = Vocabulary.of(table, recipe.answers)
    vectors, answers = initial_vectors(vocabulary, recipe.word_vectors, recipe.seed)
    write_json(path / VOCABULARY, {"words": vocabulary.words, "answers": vocabulary.answers})
    save_tensors(path / WORD_VECTORS, {"vectors": vectors, "answers": answers})
    seen = np.unique(fingerprints(table, inputs.training_images))
    save_tensors(path / TRAINED_ON, {"fingerprints": torch.from_numpy(seen)})
    if backbone:
        save_tensors(path / BACKBONE, backbone)
    manifest = Manifest(
        format=FORMAT,
        model=msgspec.convert(settings, ModelSettings),
        recipe=recipe,
        tuning=tuning,
        requested=sorted(given),
        identity=inputs.store.identity,
        backbone_hash=tensors_hash(backbone) if backbone else None,
        word_units=vectors.shape[1],
        data_hash=inputs.digest(),
        **_links(path, inputs),
    )
    write_manifest(path, manifest)


def _links(path: Path, inputs: Inputs) -> dict[str, Any]:
    store = inputs.store.path
    return {
        "data": Link.to(inputs.questions.anchor, path),
        "store": store if "://" in store else Link.to(Path(store), path),
    }
