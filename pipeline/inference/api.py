"""`evaluate`: the score of a run, or of a results file. The second never loads torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.options import DataOptions
from pipeline.errors import MissingPicturesError, PipelineError, StoreNeededError
from pipeline.inference.details import check_details, details_of, write_details
from pipeline.inference.replies import count_unfamiliar
from pipeline.questions.choices import EARLIER
from pipeline.questions.dataset import DataSet, submission_note
from pipeline.questions.formats.memory import ROWS, are_same_rows, saved_rows
from pipeline.questions.table import Split, distinct
from pipeline.runs.folder import Run, SavedModel, is_finished, open_run
from pipeline.runs.record import other_seeds
from pipeline.scoring.accuracy import is_official, question_scores, summarize
from pipeline.scoring.breakdown import Groups, by_kind, groups_by, scores_by
from pipeline.scoring.intervals import accuracy_interval, over_seeds, units_of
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
    import torch

    from pipeline.inference.evaluation import Answered

PathLike = str | os.PathLike[str]


def evaluate(
    run: PathLike | None = None,
    *,
    split: str | None = None,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: PathLike | Mapping[str, str] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    results: PathLike | None = None,
    output: PathLike | None = None,
    details: PathLike | None = None,
    by: str | Sequence[str] | None = None,
    rule: str | int | None = None,
    per_question: bool = False,
    skip_missing: bool = False,
    trust_code: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Score a run or a pack, or with `results` anyone's file, and return what `--json` prints."""
    rule = None if rule is None else str(rule)
    options = DataOptions(data, columns, skip_missing, answer_keys, splits, answer_map)
    table = None if details is None else Path(details)
    if table is not None:
        check_details(table)
        if output is not None and Path(output).resolve() == table.resolve():
            raise PipelineError("--details and --output write different tables. Name two files.")
    if results is not None:
        if output is not None or images or not Path(results).exists():
            raise PipelineError(
                f"--results takes an existing file to score, without --output or --images; got "
                f"{results}. To choose where a run's answers are written, use --output alone."
            )
        with saved_rows(data, columns, pictures=False) as rows:
            options = replace(options, data=rows.data)
            found, questions, answers = _of_file(Path(results), run, split, options)
            groups = groups_by(found, questions, by)
            if table is not None:
                write_details(table, details_of(found, questions, answers, rule), len(answers))
        return _result(questions, answers, Path(results), table, rule, per_question, groups)

    from pipeline.inference.labels import with_changes_noted
    from pipeline.system.devices import borrowed, claim_device

    path = Path(run or DEFAULT_RUN)
    if output is not None:
        check_output(Path(output), None)
        check_name(Path(output))
    if images and features:
        raise PipelineError("Give --images or --features, not both.")
    with saved_rows(data, columns, pictures=not (images or features)) as rows, borrowed():
        folders, options = addresses(images or rows.pictures), replace(options, data=rows.data)
        places = (folders, addresses(features), claim_device(device), trust_code)
        done = answer_split(path, split, options, *places, by=by)
        groups, rule = groups_by(done.data, done.split, by), rule or done.rule
        file = _write(done, path, Path(output) if output else None, bool(folders or features))
        if table is not None:
            content = details_of(done.data, done.split, done.answers, rule, done)
            write_details(table, content, len(done.split))
        done, seeds = with_changes_noted(done), seed_scores(done, rule)
    if note := submission_note(done.data, done.split):
        say(note)
    # Read back, so that what is scored and checked for completeness is the file itself.
    answers = read_results(file, done.split)
    return _result(done.split, answers, file, table, rule, per_question, groups, done.units) | {
        "trained_on": done.overlap and done.overlap.questions,
        "trained_on_images": done.overlap and done.overlap.images,
        "images": len(done.located.images.keys),
        "left_out": done.located.skipped,
        "finished": None if path.is_file() else is_finished(done.run),
        "unfamiliar": count_unfamiliar(done.unfamiliar),
        "warnings": done.warnings,
        **seeds,
    }


def answer_split(
    path: Path,
    split: str | None,
    options: DataOptions,
    images: list[str],
    features: list[str],
    device: "torch.device",
    trust_code: bool,
    by: str | Sequence[str] | None = None,
    others: Sequence[SavedModel[Run]] = (),
) -> "Answered":
    """The pictures are those in `images`; else the run's own, or else those of one of `others`."""
    from pipeline.data.pictures import Folders
    from pipeline.data.selection import chosen_split
    from pipeline.inference.evaluation import evaluate_run
    from pipeline.inference.predictor import TrainedRun, load_run
    from pipeline.inference.unstored import answer_located, locate_in

    if images:
        model, pictures = load_run(path, str(device), trust_code), Folders(images)
        found, located, is_own = locate_in(pictures, model, split, options)
        groups_by(found, located.split, by)  # a wrong column is refused before the long work
        return answer_located(
            model, found, located, is_own, pictures, features, options.skip_missing
        )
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


def seed_scores(done: "Answered", rule: str | None) -> dict[str, Any]:
    """`seeds`, for a run of `fit --seeds`. Not where each would encode the pictures anew."""
    from pipeline.inference.evaluation import Evaluation
    from pipeline.inference.predictor import TrainedRun
    from pipeline.inference.unstored import answer_alike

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


def addresses(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or ()
    return [os.fspath(address) for address in listed]


def scored(
    split: Split,
    answers: Sequence[str],
    rule: str | None,
    units: NDArray | None = None,
    per_question: bool = False,
    groups: Groups | None = None,
) -> dict[str, Any]:
    """The official summary, with the 95% interval, each type's number of questions, and `by`."""
    scores, counts = question_scores(split, answers, rule), {}
    summary = summarize(split, answers, rule, per_question, scores=scores)
    for key, column in (("perAnswerType", "answer_type"), ("perQuestionType", "question_type")):
        names, codes = distinct(split.table[column])
        sizes = dict(zip(names, np.bincount(codes).tolist(), strict=True))
        counts[key] = {name: sizes[name] for name in summary[key]}
    units = units_of(split) if units is None else units
    summary |= {"interval": accuracy_interval(scores, units), "counts": counts}
    summary |= {} if is_official(split) else by_kind(split, answers, units)
    return summary | ({"by": scores_by(groups, scores, units)} if groups else {})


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
    results: Path, run: PathLike | None, split: str | None, options: DataOptions
) -> tuple[DataSet, Split, list[str]]:
    """Where a run held the split out, or left questions out of it, only the run knows it."""
    if run and Path(run).is_file():
        from pipeline.runs.pack import read_pack

        found = options.find(read_pack(Path(run)).first)
        return found, *match_results(results, found.choose(split))
    opened = open_run(Path(run)) if run else _default_run()
    found = _data(opened.first, bool(run), options) if opened else options.find(None)
    try:
        return found, *match_results(results, found.choose(split))
    except PipelineError:
        if opened and (options.skip_missing or _makes_splits(opened.first, found)):
            from pipeline.data.selection import chosen_split

            with suppress(PipelineError):
                found, located, _ = chosen_split(opened, opened.first.open_store(), split, options)
                return found, *match_results(results, located.split)
        raise


def _default_run() -> SavedModel[Run] | None:
    with suppress(PipelineError):
        return open_run(Path(DEFAULT_RUN))
    return None


def _data(run: Run, is_named: bool, options: DataOptions) -> DataSet:
    """A run that --run did not name speaks only for its own files, and where they are in doubt."""
    if is_named and not options.data:
        return options.find(run)
    try:
        found = options.find(run if is_named else None)
    except PipelineError:
        if options.data:
            raise
        return options.find(run)
    pairs = product((path for _, path in run.data), (source.path for source in found.sources))
    is_own = any(ours.samefile(given) or are_same_rows(ours, given) for ours, given in pairs)
    if is_own and not is_named:
        with silenced():
            found = replace(options, data=options.data or found.given).find(run)
    is_stale = found.remembered == EARLIER and not (is_named and is_own)
    return found.read_afresh() if is_stale else found


def _makes_splits(run: Run, data: DataSet) -> bool:
    division = run.manifest.division
    return bool(division.folds or division.skip_missing or data.held_back or not data.has("val"))


def _result(
    split: Split,
    answers: list[str],
    file: Path,
    details: Path | None,
    rule: str | None,
    each: bool,
    groups: Groups,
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
        scores = scored(split, answers, rule, units, each, groups)
    return scores | {
        "questions": len(split),
        **split.omissions,
        "split": split.name,
        "results": str(file),
        **({"details": str(details)} if details else {}),
    }
