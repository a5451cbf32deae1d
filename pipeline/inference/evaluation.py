"""A run's answers to a split, for `eval`, `report`, `ablate`, `fit` and the folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data import provenance
from pipeline.data.examples import Examples, cache_folders
from pipeline.data.images import Images
from pipeline.data.options import DataOptions
from pipeline.data.pictures import Pictures
from pipeline.data.selection import chosen_split
from pipeline.data.sketch import pack_warnings
from pipeline.data.splits import Located
from pipeline.encoders.spec import Extraction, mismatch
from pipeline.errors import PipelineError, examples
from pipeline.inference import held_out
from pipeline.inference.answering import answer_texts, predict
from pipeline.inference.predictor import TrainedRun
from pipeline.priors import prior_class
from pipeline.questions.dataset import DataSet
from pipeline.questions.table import Split, distinct
from pipeline.runs.folder import Run, SavedModel, is_finished
from pipeline.runs.manifest import Manifest
from pipeline.runs.weights import check_store
from pipeline.scoring.accuracy import is_official, question_scores, summarize
from pipeline.store.folder import open_folder
from pipeline.store.layout import is_store
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say
from pipeline.system.shell import quoted


@dataclass(frozen=True)
class Answered:
    """A model's answers to a split."""

    model: TrainedRun
    data: DataSet
    is_own: bool  # whether the data is the run's own
    located: Located
    answers: list[str]
    confidence: NDArray
    overlap: provenance.Overlap | None  # a pack keeps no trace of what it was trained on
    warnings: list[str]
    run: SavedModel[Any]
    pictures: Pictures = field(kw_only=True)
    flagged: list[list[str]] = field(kw_only=True, default_factory=list)  # found while answering

    @property
    def split(self) -> Split:
        return self.located.split

    @property
    def rule(self) -> str | None:
        return rule_for(self.model.saved.first.manifest, self.split)

    @cached_property
    def scores(self) -> NDArray:
        return question_scores(self.split, self.answers, self.rule)

    @property
    def overall(self) -> float:
        return summarize(self.split, self.answers, self.rule)["overall"]

    @property
    def units(self) -> NDArray:
        """For each question, what rises and falls with it: its group, or else its picture."""
        groups, group_of = distinct(self.split.table["group"])
        alone = np.array([not group for group in groups])[group_of]
        return np.where(alone, len(groups) + self.located.images.of_question, group_of)

    @cached_property
    def unfamiliar(self) -> list[list[str]]:
        return self.flagged


@dataclass(frozen=True)
class Evaluation(Answered):
    """From a run's stored features, which can be asked again."""

    stores: list[FeatureStore]  # each member's
    inputs: list[Examples]

    @cached_property
    def unfamiliar(self) -> list[list[str]]:
        """It reads the features again, so only those who ask pay for it."""
        return self.model.unfamiliar(self.inputs, np.arange(len(self.answers)))


def rule_for(manifest: Manifest, split: Split) -> str | None:
    """A preset's rule is for the official files. None is whatever suits the split."""
    rule = manifest.recipe.rule
    return rule if rule != "auto" and (manifest.rule_forced or is_official(split)) else None


def open_stores(run: SavedModel[Run], features: str | Sequence[str] | None) -> list[FeatureStore]:
    """Each member's. Without `features`, they are the run's own."""
    named = [features] if isinstance(features, str) else list(features or ())
    for address in named:
        if isinstance(run.first.manifest.identity, Extraction) and not is_store(
            open_folder(address)
        ):
            again = quoted("--like", run.path, "--features", address)
            raise PipelineError(
                f"There is no feature store at {address}. Make it with "
                f"`pipeline extract --images DIR {again}`."
            )
    if named:
        return stores_for(run, [FeatureStore.open(address) for address in dict.fromkeys(named)])
    by_store = {member.store: member for member in run.members}
    return stores_for(run, [member.open_store() for member in by_store.values()])


def stores_for(run: SavedModel[Run], opened: Sequence[FeatureStore]) -> list[FeatureStore]:
    """For each member, the first that fits it."""
    stores = []
    for member in run.members:
        fitting = [s for s in opened if not mismatch(member.manifest.identity, s.identity)]
        if not fitting:
            check_store(member, opened[-1])
        stores.append(fitting[0])
    return stores


def inputs_on(
    model: TrainedRun,
    located: Located,
    stores: Sequence[FeatureStore],
    images: Images | None = None,
    train_too: bool = False,
) -> list[Examples]:
    """`images` gives the questions other pictures than their own. See `held_out.factors`."""
    images, sources = images or located.images, []
    for member, store in zip(model.members, stores, strict=True):
        if store is not stores[0]:
            _require(store, images)
        sources.append((images, store, cache_folders(store, member.path)))
    inputs = model.inputs(located.table, sources)
    factors = held_out.factors(model.saved, located.images, train_too)[located.images.of_question]
    if (factors != 1).any():
        for view, column in zip(inputs, factors.T, strict=True):
            view.factors = column
    return inputs


def evaluate_run(
    run: SavedModel[Run],
    split: str | None,
    options: DataOptions | None,
    features: str | Sequence[str] | None,
    device: torch.device,
    trust_code: bool = False,
) -> Evaluation:
    """Without a `split`: the file that the options name, whole; or else val."""
    model, stores = TrainedRun(run, device, trust_code), open_stores(run, features)
    found, located, is_own = chosen_split(run, stores[0], split, options or DataOptions())
    return evaluate_on(run, model, found, located, stores, is_own)


def evaluate_on(
    run: SavedModel[Run],
    model: TrainedRun,
    data: DataSet,
    located: Located,
    stores: list[FeatureStore],
    is_own: bool = True,
    train_too: bool = False,
) -> Evaluation:
    overlap, warnings = cautions(run, model, located, stores[0], train_too)
    inputs = inputs_on(model, located, stores, None, train_too)
    found = predict(model.ensemble, inputs, model.device)
    answers = answer_texts(inputs[0], found.best)
    parts = (located, answers, found.confidence, overlap, warnings)
    return Evaluation(model, data, is_own, *parts, run, stores, inputs, pictures=stores[0])


def cautions(
    run: SavedModel[Run] | None,
    model: TrainedRun,
    located: Located,
    pictures: Pictures,
    train_too: bool = False,
) -> tuple[provenance.Overlap | None, list[str]]:
    """What was trained on, and the warnings, which are said too. A pack has no `run`."""
    sizes, overlap, warnings = (len(located.split), len(located.images.keys)), None, []
    if run is not None:
        overlap = held_out.overlap(run, located, train_too)
        if note := provenance.overlap_note(overlap, *sizes, located.split.name):
            warnings.append(f"{run.path} was {note}")
        notes = held_out.changed_val_note(run, located), held_out.shared_test_note(run, located)
        warnings += [f"{run.path} {note}" for note in notes if note]
    if run is not None and not is_finished(run):
        warnings.append(
            f"{run.path} is unfinished: these are its best weights after "
            f"{len(run.first.history())} epochs. Repeat its training command to finish it."
        )
    warnings += pack_warnings(model.saved, located.split.name, located.images.keys)
    official = located.split.kind in ("vqa", "gqa") and located.split.answered
    for prior in {prior_class(member.manifest.identity) for member in model.members}:
        paths = (f"{pictures.index[name].origin}/{name}" for name in located.images.names)
        warnings += prior.warnings(paths, official)
    for warning in warnings:
        say(f"WARNING: {warning}")
    return overlap, warnings


def _require(store: FeatureStore, images: Images) -> None:
    """A second store must hold the very pictures that the first does."""
    held = {store.index[name].key for name in store.images}
    if lacking := [n for n, key in zip(images.names, images.keys, strict=True) if key not in held]:
        raise PipelineError(
            f"{store.path} lacks {len(lacking):,} of the pictures: {examples(lacking)}. Extract "
            "them into it too, or repeat `pipeline fit`."
        )
