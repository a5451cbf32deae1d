"""Scoring a run or a pack on any pictures: from stored features if it has them all, else anew."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.data.options import DataOptions
from pipeline.data.pictures import Folders, Pictures
from pipeline.data.selection import chosen_split
from pipeline.data.splits import Located
from pipeline.errors import MissingPicturesError, PipelineError, StoreNeededError, examples
from pipeline.inference import held_out
from pipeline.inference.evaluation import (
    Answered,
    Evaluation,
    cautions,
    evaluate_on,
    evaluate_run,
    stores_for,
)
from pipeline.inference.explanation import Explanation
from pipeline.inference.predictor import TrainedRun, load_run
from pipeline.pictures.decoding import Job
from pipeline.pictures.sources import source_of
from pipeline.questions.dataset import DataSet
from pipeline.runs.folder import Run, SavedModel, open_run
from pipeline.runs.pack import LOST_WORDS, Packed
from pipeline.runs.record import other_seeds
from pipeline.scoring.accuracy import summarize
from pipeline.scoring.breakdown import groups_by
from pipeline.scoring.intervals import over_seeds
from pipeline.store.origins import Entry
from pipeline.store.reader import FeatureStore
from pipeline.system.console import Progress, say, silenced


def answer_split(
    path: Path,
    split: str | None,
    options: DataOptions,
    images: list[str],
    features: list[str],
    device: torch.device,
    trust_code: bool,
    by: str | Sequence[str] | None = None,
    others: Sequence[SavedModel[Run]] = (),
) -> Answered:
    """The pictures are those in `images`; else the run's own, or else those of one of `others`."""
    if images:
        model, pictures = load_run(path, str(device), trust_code), Folders(images)
        found, located, is_own = locate_in(pictures, model, split, options)
        groups_by(found, located.split, by)  # a wrong column is refused before the long work
        skip_missing = options.skip_missing or model.saved.first.manifest.division.skip_missing
        return answer_located(model, found, located, is_own, pictures, features, skip_missing)
    instead = " in place of --features" * bool(features)
    if path.is_file():
        raise PipelineError(
            f"To score the pack {path}, name the folder of the pictures with --images{instead}."
        )
    run = open_run(path)
    try:
        return evaluate_run(run, split, options, features, device, trust_code)
    except (MissingPicturesError, StoreNeededError) as error:
        for other in others:
            with suppress(MissingPicturesError, StoreNeededError):
                asked = chosen_split(run, store := other.first.open_store(), split, options)
                model = TrainedRun(run, device, trust_code)
                return answer_located(model, *asked, store, [one.store for one in other.members])
        if isinstance(error, StoreNeededError):
            raise PipelineError(
                f"{error} Or name the pictures' folder with --images DIR."
            ) from None
        error.mend = "Import their features into the store"
        if hasattr(run.first.manifest.identity, "weights"):
            error.mend = f"Name the folder of the pictures with --images DIR{instead}"
        raise


def seed_scores(done: Answered, rule: str | None) -> dict[str, Any]:
    """`seeds`, for a run of `fit --seeds`. Not where each would encode the pictures anew."""
    if not (isinstance(done, Evaluation) and done.split.answered):
        return {}
    answers = [done.answers]
    for path in other_seeds(done.run.path):
        with silenced(keep_progress=True):
            answers.append(
                answer_alike(TrainedRun(open_run(path), done.model.device), done).answers
            )
    if len(answers) == 1:
        return {}
    return {"seeds": over_seeds([summarize(done.split, a, rule)["overall"] for a in answers])}


def locate_in(
    pictures: Folders, model: TrainedRun, split: str | None, options: DataOptions
) -> tuple[DataSet, Located, bool]:
    """As `chosen_split`, among pictures that have yet to be read."""
    saved: SavedModel[Any] = model.saved
    rules = model.specs[0].pixel_rules
    try:
        if isinstance(saved.first, Run):
            pictures.identify(_known(saved), rules)
            return chosen_split(saved, pictures, split, options)
        found = options.find(saved.first, pictures.folders())
        chosen = found.choose(split)
        pictures.keep_asked(found, [chosen.name])
        pictures.identify({}, rules)
        say("A pack has no record of its training questions. Make sure that these are others.")
        return found, Located.find(chosen, pictures, options.skip_missing), False
    except MissingPicturesError as error:
        error.mend = "Give --images once for each of their folders"
        raise


def answer_located(
    model: TrainedRun,
    data: DataSet,
    located: Located,
    is_own: bool,
    pictures: Pictures,
    features: Sequence[str] = (),
    skip_missing: bool = False,
) -> Answered:
    """`features` are stores to look in besides the run's own."""
    saved: SavedModel[Any] = model.saved
    run = saved if isinstance(saved.first, Run) else None
    if run and (stores := _stores_with(located, pictures, run, features)):
        return evaluate_on(run, model, data, located, stores, is_own)
    located, answers, confidence, unfamiliar = _answer(model, located, pictures, skip_missing)
    overlap, warnings = cautions(run, model, located, pictures)
    if any(isinstance(member, Packed) and member.has_lost_words for member in model.members):
        warnings.append(f"{saved.path} {LOST_WORDS}")
    parts = (answers, np.array(confidence), overlap, warnings, saved)
    return Answered(model, data, is_own, located, *parts, pictures=pictures, flagged=unfamiliar)


def answer_alike(model: TrainedRun, done: Answered, features: Sequence[str] = ()) -> Answered:
    """Another model's answers to the very same questions, whatever data it was trained on."""
    stores = [*features, *(store.path for store in getattr(done, "stores", ()))]
    return answer_located(model, done.data, done.located, done.is_own, done.pictures, stores)


def _stores_with(
    located: Located, pictures: Pictures, run: SavedModel[Run], features: Sequence[str]
) -> list[FeatureStore]:
    """For each member, one with all these pictures, which it knows by their content. Or none."""
    index, whole = {name: pictures.index[name] for name in located.images.names}, []
    for address in dict.fromkeys([*features, *(member.store for member in run.members)]):
        with suppress(PipelineError):
            store = FeatureStore(address, index=index)
            whole += [store] * (len(store) == len(index))
    with suppress(PipelineError):
        return stores_for(run, whole) if whole else []
    return []


def _known(run: SavedModel[Run]) -> Mapping[str, Entry]:
    with suppress(PipelineError), silenced():
        return run.first.open_store().index
    return {}


def _answer(
    model: TrainedRun, located: Located, pictures: Pictures, skip_missing: bool
) -> tuple[Located, list[str], list[float], list[list[str]]]:
    """Some damage shows only when a picture is decoded. Its questions are then left out too."""
    images, table = located.images, located.table
    jobs = [Job(name, source_of(pictures.index[name].origin, name)) for name in images.names]
    best, odd, errors = {}, {}, dict[str, None]()
    with (
        Progress("Answering", len(table), "questions") as progress,
        closing(_held_out_answers(model, located, jobs)) as answered,
    ):
        for row, found in answered:
            if not found.error:
                best[row] = found.answers[0] if found.answers else None
                odd[row] = list(found.unfamiliar)
            elif skip_missing:
                errors[found.error] = None
            elif isinstance(pictures, Folders):
                raise PipelineError(f"{found.error} Mend that, or add --skip-missing.")
            else:  # another run's store says where they were
                raise PipelineError(f"{found.error} Name the pictures' folder with --images DIR.")
            progress.advance(1)
    if not best:
        raise PipelineError(f"No question could be answered. {examples(errors, 3)}")
    rows, lost = sorted(best), len(table) - len(best)
    if lost:
        say(f"Left out {lost:,} more questions. {examples(errors, 3)}")
        located = replace(located.take(np.array(rows)), skipped=located.skipped + lost)
    each = [best[row] for row in rows]
    sure = [a.probability if a else 0 for a in each]
    return located, [a.answer if a else "" for a in each], sure, [odd[row] for row in rows]


def _held_out_answers(
    model: TrainedRun, located: Located, jobs: list[Job]
) -> Generator[tuple[int, Explanation]]:
    """Each row's, from the members that `evaluate_on` would ask."""
    picture_of = located.images.of_question
    kinds, kind_of = np.unique(
        held_out.factors(model.saved, located.images), axis=0, return_inverse=True
    )
    for kind, factors in enumerate(kinds):
        rows = np.flatnonzero(kind_of[picture_of] == kind)
        asked = located.table.select(["question", "choices"]).take(rows).to_pydict()
        some = model if (factors == 1).all() else model.reweighted(factors)
        each = picture_of[rows].tolist(), asked["question"], asked["choices"]
        with closing(some.answer_rows(jobs, *each, top=1)) as answered:
            yield from ((int(rows[at]), found) for at, found in answered)
