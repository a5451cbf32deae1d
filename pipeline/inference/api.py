"""`evaluate`: the score of a run, or of a results file. The second never loads torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.options import DataOptions
from pipeline.errors import PipelineError
from pipeline.inference.details import check_details, details_of, write_details
from pipeline.inference.replies import count_unfamiliar
from pipeline.inference.results_file import questions_answered
from pipeline.questions.dataset import submission_note
from pipeline.questions.formats.memory import ROWS, saved_rows
from pipeline.questions.table import Split, distinct
from pipeline.runs.folder import is_finished, open_run
from pipeline.scoring.accuracy import is_official, question_scores, summarize
from pipeline.scoring.breakdown import Groups, by_kind, groups_by, scores_by
from pipeline.scoring.intervals import accuracy_interval, units_of
from pipeline.scoring.results import (
    check_name,
    is_results,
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
            found, questions, answers = questions_answered(Path(results), run, split, options)
            groups = groups_by(found, questions, by)
            if table is not None:
                write_details(table, details_of(found, questions, answers, rule), len(answers))
        return _result(questions, answers, Path(results), table, rule, per_question, groups)

    from pipeline.inference.labels import with_changes_noted
    from pipeline.inference.unstored import answer_split, seed_scores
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


def _write(done: Answered, run: Path, output: Path | None, other_pictures: bool) -> Path:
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


def _are_own(run: Path, done: Answered) -> bool:
    """Whether the run's own store has these very pictures under the questions' names."""
    from pipeline.data.splits import Located

    with suppress(PipelineError), silenced():
        own = Located.find(done.split, open_run(run).first.open_store())
        return own.images.each_key() == done.located.images.each_key()
    return False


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
