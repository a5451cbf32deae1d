"""One `predict`: check all that can be checked, answer what is still to do, and write the table."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from eval.asking import loaded, typed_choices
from eval.prediction.inputs import EveryPicture, Table
from eval.prediction.journal import Journal, Task, journal_for
from pipeline.data import provenance
from pipeline.data.options import DataOptions
from pipeline.data.pictures import Folders
from pipeline.data.sketch import pack_warnings
from pipeline.errors import PipelineError
from pipeline.inference.arguments import checked
from pipeline.inference.predictor import TrainedRun
from pipeline.inference.replies import Outcome, count_note, count_unfamiliar
from pipeline.pictures.decoding import Job
from pipeline.pictures.sources import file_stamp, read_all
from pipeline.runs.folder import Run, SavedModel
from pipeline.runs.manifest import encode
from pipeline.scoring import writers
from pipeline.system.console import Progress, say
from pipeline.system.hashes import content_key, json_hash
from pipeline.system.outputs import check_output, writing
from pipeline.system.tensors import quick_hash

SUBJECT = "predictions"
FAILURES_SHOWN, DIGITS = 5, 6
SAMPLED = 1000  # pictures, at most, are read twice to learn whether they were trained on


def predict_table(
    images: Sequence[Path],
    data: str | None,
    columns: str | None,
    questions: Sequence[str],
    choices: Sequence[str],
    output: Path,
    run: Path,
    min_confidence: float,
    trust_code: bool,
    device: str,
) -> dict[str, Any]:
    """Return what `--json` prints."""
    questions, listed = [checked(text).text for text in questions], typed_choices(choices)
    model, pictures = loaded(run, min_confidence, trust_code, device), Folders(images)
    model.specs  # noqa: B018 (it refuses a run that cannot see pictures)
    rows = (
        Table(model.saved.first, DataOptions(data, columns), pictures)
        if data
        else EveryPicture(pictures.listing(), questions)
    )
    _check_output(output, source := rows.path)
    cells = partial(Outcome.as_row, min_confidence=min_confidence, calibrated=model.calibrated)
    names = writers.output_names(rows.names, [*cells(Outcome())])
    writers.check_size(output, len(rows), names)
    with journal_for(output) as journal:
        numbers, count = journal.plan(
            _questions(rows, pictures, listed, _fingerprint(model), output)
        )
        if kept := journal.kept():
            say(f"Continuing: {kept:,} of {len(rows):,} rows were answered before.")
        files = list(pictures.files.items())
        jobs = [Job(*files[number]) for number in numbers]
        warnings = _trained_on(model, jobs) if rows.has_answers else []
        _answer(model, journal, jobs, count)
        check_output(output, SUBJECT)  # hours may have passed
        with writing(output, SUBJECT) as scratch:
            table = writers.Content(names, lambda: _records(rows, journal, cells), source)
            writers.write(scratch, output, table)
        counts = _counts(journal, min_confidence)
        for warning in warnings:
            say(f"WARNING: {warning}")
        return counts | {
            "calibrated": model.calibrated,
            "output": str(output),
            "warnings": warnings,
        }


def _check_output(output: Path, source: Path | None) -> None:
    if source and output.exists() and output.samefile(source):
        raise PipelineError(
            f"That would replace {source}, the table to answer. Choose another --output."
        )
    check_output(output, SUBJECT)
    writers.check_name(output)


def _trained_on(model: TrainedRun, jobs: Sequence[Job]) -> list[str]:
    """A table with answers may be scored next. `fit`'s model has learnt from its val too."""
    saved: SavedModel[Any] = model.saved
    sample: dict[str, Any] = {job.name: job.source for job in jobs[:: 1 + len(jobs) // SAMPLED]}
    keys = [
        key for key in read_all(sample, content_key, "Comparing").values() if isinstance(key, str)
    ]
    if not isinstance(saved.first, Run):
        return pack_warnings(saved, "the table", keys)
    seen = provenance.trained_on(saved)
    if "images" not in seen or not (count := int(provenance.among(keys, seen["images"]).sum())):
        return []
    return [
        f"{saved.path} was TRAINED ON {count:,} of the {len(keys):,} pictures that were checked, "
        "so a score of these answers is too high for new pictures. For held-out answers to val, "
        "use `pipeline eval --split val --details FILE`."
    ]


def _fingerprint(model: TrainedRun) -> str:
    """It changes whenever the run's answers may have."""
    members = [[encode(run.manifest), run.vocabulary()] for run in model.members]
    network = model.ensemble
    tensors = quick_hash(network.state_dict() | model.familiarity)
    return json_hash([members, tensors, network.weights, network.temperature, network.closed])


def _questions(
    rows: Table | EveryPicture, pictures: Folders, usual: list[str], run: str, output: Path
) -> Iterator[Task | str]:
    """Each row's question, or why it cannot be asked."""
    numbers = {name: number for number, name in enumerate(pictures.files)}  # as they are best read
    for row in rows:
        writers.check_cells(output, row.number, row.cells.values())
        try:
            if row.error:
                raise PipelineError(f"{row.error[0].upper()}{row.error[1:].rstrip('.')}.")
            name, question = rows.picture(row), checked(row.question, row.choices or usual)
        except PipelineError as error:
            yield str(error)
            continue
        source = pictures.files[name]
        decides = ascii([run, source, file_stamp(source.path), question])
        key = hashlib.blake2b(decides.encode(), digest_size=16).digest()
        yield Task(key, numbers[name], question)


def _answer(model: TrainedRun, journal: Journal, pictures: Sequence[Job], count: int) -> None:
    with (
        Progress("Answering", count, "questions") as progress,
        closing(model.answer_by_picture(pictures, journal.waiting(), top=2)) as answered,
    ):
        for key, explained in answered:
            outcome = explained.outcome
            rounded = outcome.probability and round(outcome.probability, DIGITS)
            journal.add(key, outcome._replace(probability=rounded), bool(explained.unscored))
            progress.advance(1)
    journal.save()


def _records(
    rows: Table | EveryPicture, journal: Journal, cells: Callable[[Outcome], dict[str, Any]]
) -> Iterator[list[Any]]:
    for row, (outcome, _) in zip(rows, journal.outcomes(), strict=True):
        yield [*(row.cells[name] for name in rows.names), *cells(outcome).values()]


def _counts(journal: Journal, least: float) -> dict[str, Any]:
    counts = Counter({"predicted": 0, "failed": 0, "unsure": 0, "unscored": 0})
    for number, (outcome, unscored) in enumerate(journal.outcomes(), 1):
        if outcome.probability is None:
            counts["failed"] += 1
            if counts["failed"] <= FAILURES_SHOWN:
                say(f"Question {number:,}: {outcome.error}")
            continue
        counts["predicted"] += 1
        counts["unsure"] += outcome.is_unsure(least)
        counts["unscored"] += unscored
    if counts["failed"] > FAILURES_SHOWN:
        say(f"The `error` column gives the reason for each of the {counts['failed']:,} failures.")
    if counts["unscored"]:
        say(
            f"In {counts['unscored']:,} rows a choice was never a training answer, and this run "
            "cannot score such. Their answers and confidence are among the other choices."
        )
    odd = count_unfamiliar(outcome.unfamiliar.split() for outcome, _ in journal.outcomes())
    if odd["rows"]:
        say(f"{count_note(odd)} They have no confidence: see the `unfamiliar` column.")
    return {**counts, "unfamiliar": odd}
