"""One `predict`: check all that can be checked, answer what is still to do, and write the table."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from eval.asking import checked_choices, checked_question
from eval.prediction import writers
from eval.prediction.answering import answer_all, fingerprint
from eval.prediction.inputs import EveryPicture, Pictures, Table, stamp, table_path
from eval.prediction.journal import Journal, Question, journal_for
from pipeline.encoders.listing import find_images
from pipeline.errors import PipelineError
from pipeline.runs.outputs import check_output, writing
from pipeline.runs.predictor import load_run
from pipeline.system.console import say
from pipeline.system.devices import claim_device

SUBJECT = "predictions"
FAILURES_SHOWN = 5


def predict_table(
    images: Path,
    data: str | None,
    columns: str | None,
    questions: Sequence[str],
    choices: str | None,
    output: Path,
    run: Path,
    min_confidence: float,
    trust_code: bool,
    device: str,
) -> dict[str, Any]:
    """Return what `--json` prints."""
    questions, listed = [*map(checked_question, questions)], checked_choices(choices)
    source = table_path(data, columns) if data else None
    _check_output(output, source)
    claim_device(device)
    model, listing = load_run(run, device, trust_code), find_images(images)
    model.specs  # noqa: B018 (it refuses a run that cannot see pictures)
    remembered, pictures = model.members[0][0].manifest.columns, Pictures(listing)
    rows = Table(source, columns, remembered) if source else EveryPicture(listing, questions)
    names = _output_names(rows.names)
    writers.check_size(output, len(rows), names)
    with journal_for(output) as journal:
        numbers, count = journal.plan(
            _questions(rows, pictures, listed, fingerprint(model), output)
        )
        if kept := journal.kept():
            say(f"Continuing: {kept:,} of {len(rows):,} rows were answered before.")
        answer_all(model, journal, pictures, numbers, count)
        journal.save(now=True)
        check_output(output, SUBJECT)  # hours may have passed
        with writing(output, SUBJECT) as partial:
            table = writers.Content(names, lambda: _records(rows, journal, min_confidence), source)
            writers.write(partial, output, table)
        return _counts(journal, min_confidence) | {"output": str(output)}


def _check_output(output: Path, source: Path | None) -> None:
    if source and output.exists() and output.samefile(source):
        raise PipelineError(
            f"That would replace {source}, the table to answer. Choose another --output."
        )
    check_output(output, SUBJECT)
    writers.check_name(output)


def _output_names(own: Sequence[str]) -> list[str]:
    """Other commands find our columns by name, so a namesake of the user's gives way."""
    names, taken = [], {name.casefold() for name in own}
    for name in own:
        new = name
        if name.casefold() in writers.ADDED:
            while new.casefold() in taken:
                new = f"input_{new}"
            taken.add(new.casefold())
            say(f"The table's own column '{name}' is kept as '{new}'.")
        names.append(new)
    return [*names, *writers.ADDED]


def _questions(
    rows: Table | EveryPicture, pictures: Pictures, usual: list[str], run: str, output: Path
) -> Iterator[Question | str]:
    """Each row's question, or why it cannot be asked."""
    for row in rows:
        writers.check_cells(output, row.number, row.cells.values())
        if row.error:
            yield f"{row.error[0].upper()}{row.error[1:].rstrip('.')}."
        elif isinstance(found := pictures.find(row.image, rows.split_of(row)), str):
            yield found
        else:
            source, choices = pictures.sources[found], row.choices or usual
            decides = ascii([run, source, stamp(source.path), row.question, choices])
            key = hashlib.blake2b(decides.encode(), digest_size=16).digest()
            yield Question(key, found, row.question, choices)


def _records(rows: Table | EveryPicture, journal: Journal, least: float) -> Iterator[list[Any]]:
    for row, (best, confidence, second, error, _) in zip(rows, journal.outcomes(), strict=True):
        if confidence is not None and confidence < least:
            best = second = None
        yield [*(row.cells[name] for name in rows.names), best, confidence, second, error]


def _counts(journal: Journal, least: float) -> dict[str, int]:
    counts = Counter({"predicted": 0, "failed": 0, "unsure": 0, "unscored": 0})
    for number, outcome in enumerate(journal.outcomes(), 1):
        if outcome.confidence is None:
            counts["failed"] += 1
            if counts["failed"] <= FAILURES_SHOWN:
                say(f"Question {number:,}: {outcome.error}")
            continue
        counts["predicted"] += 1
        counts["unsure"] += outcome.confidence < least
        counts["unscored"] += bool(outcome.unscored)
    if counts["failed"] > FAILURES_SHOWN:
        say(f"The `error` column gives the reason for each of the {counts['failed']:,} failures.")
    if counts["unscored"]:
        say(
            f"In {counts['unscored']:,} rows a choice was never a training answer, and this run "
            "cannot score such. Their answers and confidence are among the other choices."
        )
    return dict(counts)
