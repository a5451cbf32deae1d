"""`evaluate`: the score of a run, or of a results file. The second never loads torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import MissingPicturesError, PipelineError, StoreNeededError
from pipeline.questions.choices import EARLIER
from pipeline.questions.dataset import DataSet, submission_note
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.memory import ROWS, are_same_rows, saved_rows
from pipeline.questions.table import Split, distinct
from pipeline.runs.folder import Run, SavedModel, is_finished, open_run
from pipeline.scoring.accuracy import question_scores, summarize
from pipeline.scoring.intervals import accuracy_interval, units_of
from pipeline.scoring.results import (
    check_name,
    is_results,
    match_results,
    read_results,
    write_results,
)
from pipeline.system.console import say, silenced
from pipeline.system.files import relative_path
from pipeline.system.hashes import json_hash
from pipeline.system.outputs import check_output, writing
from pipeline.system.places import DEFAULT_RUN

if TYPE_CHECKING:
    from pipeline.inference.evaluation import Answered

PathLike = str | os.PathLike[str]


def evaluate(
    run: PathLike | None = None,
    *,
    split: str | None = None,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    results: PathLike | None = None,
    output: PathLike | None = None,
    rule: str | int | None = None,
    per_question: bool = False,
    skip_missing: bool = False,
    trust_code: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Score a run or a pack, or with `results` anyone's file, and return what `--json` prints."""
    rule = None if rule is None else str(rule)
    if results is not None:
        if output is not None or images or not Path(results).exists():
            raise PipelineError(
                f"--results takes an existing file to score, without --output or --images; got "
                f"{results}. To choose where a run's answers are written, use --output alone."
            )
        with saved_rows(data, columns, pictures=False) as rows:
            asked = (rows.data, columns, skip_missing, answer_keys)
            questions, answers = _of_file(Path(results), run, split, *asked)
        return _result(questions, answers, Path(results), rule, per_question)

    from pipeline.system.devices import borrowed, claim_device

    path = Path(run or DEFAULT_RUN)
    if output is not None:
        check_output(Path(output), None)
        check_name(Path(output))
    with saved_rows(data, columns, pictures=not (images or features)) as rows, borrowed():
        folders = addresses(images or rows.pictures)
        options = (claim_device(device), columns, skip_missing, trust_code, answer_keys)
        done = _answer(path, folders, addresses(features), split, rows.data, *options)
    file = _write(done, path, Path(output) if output else None, bool(folders or features))
    if note := submission_note(done.data, done.split):
        say(note)
    # Read back, so that what is scored and checked for completeness is the file itself.
    answers = read_results(file, done.split)
    result = _result(done.split, answers, file, rule or done.rule, per_question, done.units)
    return result | {
        "trained_on": done.overlap and done.overlap.questions,
        "trained_on_images": done.overlap and done.overlap.images,
        "images": len(done.located.images.keys),
        "left_out": done.located.skipped,
        "finished": None if path.is_file() else is_finished(open_run(path)),
        "warnings": done.warnings,
    }


def _answer(
    path: Path, images: list[str], features: list[str], split: str | None, data: Any, *options: Any
) -> "Answered":
    from pipeline.inference.evaluation import evaluate_run
    from pipeline.inference.unstored import evaluate_pictures

    if images and features:
        raise PipelineError("Give --images or --features, not both.")
    if images:
        return evaluate_pictures(path, images, split, data, *options)
    if path.is_file():
        raise PipelineError(
            f"To score the pack {path}, name the folder of the pictures with --images"
            + ", in place of --features" * bool(features)
            + "."
        )
    run = open_run(path)
    has_encoder = hasattr(run.first.manifest.identity, "weights")
    instead = " in place of --features" * bool(features)
    try:
        return evaluate_run(run, split, data, features, *options)
    except MissingPicturesError as error:
        if has_encoder:
            error.mend = f"Name the folder of the pictures with --images DIR{instead}"
        raise
    except StoreNeededError as error:
        raise PipelineError(f"{error} Or name the pictures' folder with --images DIR.") from None


def addresses(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or ()
    return [os.fspath(address) for address in listed]


def scored(
    split: Split,
    answers: Sequence[str],
    rule: str | None,
    units: NDArray | None = None,
    per_question: bool = False,
) -> dict[str, Any]:
    """The official summary, with the 95% interval and each type's number of questions."""
    scores, counts = question_scores(split, answers, rule), {}
    summary = summarize(split, answers, rule, per_question, scores=scores)
    for key, column in (("perAnswerType", "answer_type"), ("perQuestionType", "question_type")):
        names, codes = distinct(split.table[column])
        sizes = dict(zip(names, np.bincount(codes).tolist(), strict=True))
        counts[key] = {name: sizes[name] for name in summary[key]}
    interval = accuracy_interval(scores, units_of(split) if units is None else units)
    return summary | {"interval": interval, "counts": counts}


def _write(done: "Answered", run: Path, output: Path | None, other_pictures: bool) -> Path:
    """Other questions or pictures than the run's own get a file of their own.

    A pack's lies in the current folder.
    """
    name, anchor, subjects = done.split.name, done.data.anchor, []
    if not done.is_own:
        # The folder of rows from Python is named by their content, and lies anywhere.
        is_rows = ROWS in anchor.parts
        subjects.append(
            anchor.parent.name if is_rows else relative_path(anchor.resolve(), run.resolve())
        )
        if (stem := anchor.name.partition(".")[0][:40]) != "train":
            name += f"-{stem}"
    if other_pictures and not _are_own(run, done):
        subjects += done.located.images.keys
    name += f"-{json_hash(ascii(subjects))[:6]}" if subjects else ""
    usual = (
        Path(f"{run.stem}-results-{name}.json") if run.is_file() else run / f"results-{name}.json"
    )
    file, subject = output or usual, f"the answers to '{name}'"
    # Earlier releases kept no list of what they wrote.
    if output or not (file.exists() and is_results(file)):
        check_output(file, subject)
    with writing(file, subject) as scratch:
        write_results(file, done.split, done.answers, to=scratch)
    return file


def _are_own(run: Path, done: "Answered") -> bool:
    """Whether the run's own store has these very pictures under the questions' names."""
    from pipeline.data.splits import Located

    with suppress(PipelineError), silenced():
        own = Located.find(done.split, open_run(run).first.open_store())
        return own.images.each_key() == done.located.images.each_key()
    return False


def _of_file(
    results: Path,
    run: PathLike | None,
    split: str | None,
    data: Any,
    columns: Any,
    skip: bool,
    keys: str | None,
) -> tuple[Split, list[str]]:
    """Where a run held the split out, or left questions out of it, only the run knows it."""
    if run and Path(run).is_file():
        from pipeline.runs.pack import read_pack

        has = read_pack(Path(run)).first.manifest
        remembered = None if has.answer_keys == EARLIER else has.answer_keys
        found = find_data(data, (), columns, keys, remembered)
        return match_results(results, found.choose(split))
    opened = open_run(Path(run)) if run else _default_run()
    found = _data(opened.first if opened else None, bool(run), data, columns, keys)
    try:
        return match_results(results, found.choose(split))
    except PipelineError:
        if opened and (skip or _makes_splits(opened.first, found)):
            from pipeline.data.selection import chosen_split

            with suppress(PipelineError):
                store = opened.first.open_store()
                located = chosen_split(opened, store, split, data, columns, skip, keys)[1]
                return match_results(results, located.split)
        raise


def _default_run() -> SavedModel[Run] | None:
    with suppress(PipelineError):
        return open_run(Path(DEFAULT_RUN))
    return None


def _data(run: Run | None, is_named: bool, data: Any, columns: Any, keys: str | None) -> DataSet:
    """A run that --run did not name speaks only for its own files, and where they are in doubt."""
    if run is None:
        return find_data(data, (), columns, keys)
    remembered = run.manifest.answer_keys
    own = partial(find_data, run.data, (), columns or run.manifest.columns, keys, remembered)
    if is_named and not data:
        return own()
    try:
        found = find_data(data, (), columns, keys)
    except PipelineError:
        if data:
            raise
        return own()
    pairs = product((path for _, path in run.data), (source.path for source in found.sources))
    is_own = any(ours.samefile(given) or are_same_rows(ours, given) for ours, given in pairs)
    holds = (is_named and is_own) if remembered == EARLIER else (is_named or is_own)
    return replace(found, remembered=remembered) if holds and not keys else found


def _makes_splits(run: Run, data: DataSet) -> bool:
    division = run.manifest.division
    return bool(division.folds or division.skip_missing or data.held_back or not data.has("val"))


def _result(
    split: Split,
    answers: list[str],
    file: Path,
    rule: str | None,
    each: bool,
    units: NDArray | None = None,
) -> dict[str, Any]:
    scores: dict[str, Any] = {
        "overall": None,
        "perAnswerType": {},
        "perQuestionType": {},
        "rule": None,
        "interval": None,
        "counts": {"perAnswerType": {}, "perQuestionType": {}},
    }
    if split.answered:
        scores = scored(split, answers, rule, units, each)
    return scores | {
        "questions": len(split),
        **split.omissions,
        "split": split.name,
        "results": str(file),
    }
