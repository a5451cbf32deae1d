"""Results files, in the form that each data set's server takes."""

import csv
import gzip
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import PipelineError, examples
from pipeline.questions.cells import as_text, label_of, shown
from pipeline.questions.column_roles import ColumnRoles
from pipeline.questions.columns import find_fields, name_key
from pipeline.questions.formats.batches import Batch, Reading
from pipeline.questions.formats.files import extension, read_bytes, read_json
from pipeline.questions.formats.memory import records_of
from pipeline.questions.formats.records import peek, read_batches
from pipeline.questions.matching import CONTENT
from pipeline.questions.table import BLANK, CAUSES, Split, has_choices
from pipeline.scoring.keys import choices_meant
from pipeline.system.console import say
from pipeline.system.files import write_bytes

Results = str | os.PathLike[str] | Mapping[Any, Any] | Iterable[Mapping[str, Any]]
# The keys of a question's id and of its answer.
KEYS = {
    "vqa": ("question_id", "answer"),
    "table": ("question_id", "answer"),
    "vizwiz": ("image", "answer"),
    "gqa": ("questionId", "prediction"),
}
PREDICTIONS = (
    "prediction", "pred", "predictedanswer", "predanswer", "modelanswer", "modelprediction"
)  # fmt: skip
REPLIES = ("response", "output", "modelresponse", "modeloutput", "completion")
MARK = "predicted"  # tells results that carry their questions from a data set
TELLING = ["image", "question", "choices"]  # what tells a question from others where it has no id
EMBEDDED = re.compile(r".*/(?=[^/]*\.parquet#)", re.IGNORECASE)
FORMATS = (".json", ".jsonl", ".csv")
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?")


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def check_name(path: Path) -> None:
    if extension(path) not in FORMATS:
        raise PipelineError(
            f"Cannot write results as {path.name}. End it in {', '.join(FORMATS)} or .json.gz."
        )


def is_results(path: Path) -> bool:
    """Whether the file has the fields of a results file, and so is no one's questions."""
    try:
        names = set(peek(path, {"answer": "prediction"}, ("id",)).columns)
    except PipelineError:
        return False
    return names in map(set, KEYS.values()) or names >= {*KEYS["table"], MARK}


def write_results(path: Path, split: Split, answers: Sequence[str], to: Path | None = None) -> None:
    """In the form that `path` names; into the scratch file `to`, if there is one."""
    check_name(path)
    id_key, answer_key = KEYS[split.kind]
    ids = split.table["id"].to_pylist()
    if id_key == "question_id" and all(map(PLAIN_INTEGER.fullmatch, ids)):
        ids = list(map(int, ids))
    records = [{id_key: i, answer_key: answer} for i, answer in zip(ids, answers, strict=True)]
    if split.numbered:  # row numbers mean nothing once the table is sorted
        asked = split.table.select(TELLING[: 2 + has_choices(split.table)]).to_pylist()
        records = [
            record | more | {MARK: True} for record, more in zip(records, asked, strict=True)
        ]
    content = _encode(records, extension(path)).encode()
    packed = path.suffix.lower() == ".gz"
    write_bytes(to or path, gzip.compress(content, 6, mtime=0) if packed else content)


def read_results(path: Path, split: Split) -> list[str]:
    """The answers as they are written, in the split's order."""
    return _align(_read(path, split), split, str(path))[1]


def match_results(results: Results, split: Split) -> tuple[Split, list[str]]:
    """Anyone's results: the questions that they are scored on, and the answers that they mean.

    Questions that our models cannot take are scored too, if the results answer them.
    """
    records: Any = results
    source = "The list of results"
    if isinstance(results, str | os.PathLike):
        records, source = _read(Path(results), split), str(results)
    elif hasattr(results, "columns") or hasattr(results, "column_names"):
        records = records_of(results)
    split, answers = _align(records, split, source)
    return split, choices_meant(answers, split, source)


def _read(path: Path, split: Split) -> Iterable[Mapping[str, Any]]:
    if extension(path) == ".json" and read_bytes(path, 256).lstrip()[:1] == b"[":
        return list(read_json(path, list))
    return _records(path, split)


def _align(
    results: Mapping[Any, Any] | Iterable[Mapping[str, Any]], split: Split, source: str
) -> tuple[Split, list[str]]:
    """There must be exactly one answer for each question."""
    id_key, answer_key = KEYS[split.kind]
    if isinstance(results, Mapping):
        results = [{id_key: key, answer_key: answer} for key, answer in results.items()]
    records = list(results)
    first = records[0] if records and isinstance(records[0], Mapping) else {}
    answer_key = _answer_field(first, source) or answer_key
    has = find_fields(map(str, first), split.columns)
    columns = {role: name for role, name in split.columns.items() if role in has or not name}
    fields = find_fields(map(str, first), columns)
    id_key = id_key if id_key in first else fields.get("id", (id_key,))[0]
    by_text = {"image", "question"} <= fields.keys() and (split.numbered or id_key not in first)
    keys, given = [], []
    for number, record in enumerate(records, 1):
        try:
            keys.append("" if by_text else label_of(_filled(record[id_key])))
            # A row that `predict` could not answer has its `error`, and no prediction.
            answer = record[answer_key]
            given.append(as_text(answer if "error" in record else _filled(answer)))
        except KeyError, TypeError, ValueError:
            raise PipelineError(
                f"{source}, record {number}: expected '{id_key}' and '{answer_key}', each text "
                f"or a number, and found {shown(record)}."
            ) from None
    table = pa.concat_tables([split.table, *split.omitted.values()])
    known = table["id"].to_pylist()
    if by_text:
        roles = ColumnRoles(
            Path(source), Batch.of([(0, dict(record)) for record in records]), fields
        )
        keys, known = _by_text(roles, table, split)
    answers: dict[str, str] = {}
    for number, (key, answer) in enumerate(zip(keys, given, strict=True), 1):
        if key in answers:
            raise PipelineError(f"{source}, record {number}: question {key} is answered twice.")
        answers[key] = answer
    rest = iter(known[len(split) :])
    wanted = known[: len(split)]
    for cause, table in split.omitted.items():
        spare = list(islice(rest, len(table)))
        if cause != BLANK and any(map(answers.get, spare)):
            say(f"{source} answers the questions that {CAUSES[cause]}, so they are scored.")
            wanted, split = wanted + spare, split.including(cause)
    found = {
        "missing": [key for key in wanted if key not in answers],
        "not in the split": sorted(answers.keys() - set(known)),
    }
    if problems := [f"{len(odd):,} {how} ({examples(odd)})" for how, odd in found.items() if odd]:
        raise PipelineError(
            f"{source} must answer exactly the {len(wanted):,} questions of '{split.name}': "
            f"{'; '.join(problems)}. Check --split and --data."
        )
    return split, [answers[key] for key in wanted]


def _answer_field(names: Iterable[Any], source: str) -> Any:
    """Beside a prediction, `answer` is the reference, as `predict` and most scripts leave it."""
    named = {name_key(str(name)): name for name in names}
    last = () if "image" in named else ("text",)  # beside a picture, it is the question
    found = [name for name in (*PREDICTIONS, "answer", *REPLIES, *last) if name in named]
    if found[:1] == ["answer"] and (rivals := [named[name] for name in found if name in REPLIES]):
        raise PipelineError(
            f"{source} has both '{named['answer']}' and '{rivals[0]}', and either could be the "
            "model's answer. Rename the one to be scored to 'prediction'."
        )
    return named[found[0]] if found else None


def _filled(cell: Any) -> Any:
    if cell is None:
        raise ValueError
    return cell


def _by_text(results: ColumnRoles, table: pa.Table, split: Split) -> tuple[list[str], list[str]]:
    """A key for each result, and for each row of the table, from what it asks."""
    images = results.images("" if MARK in results.batch.columns else split.folder)
    # The table's rows in the order of their file, since repeated questions are told apart by it.
    places = table["row"]
    if split.numbered:  # a fold's ids begin with the name of the split that they came from
        places = pc.replace_substring_regex(table["id"], "^.*:", "").cast(pa.int64())
    order = np.argsort(places, stable=True)
    own = table.take(order).select([*TELLING, "image_name"]).to_pydict()
    if not any(image.startswith(CONTENT) for image in images):
        own["image"] = [a or b for a, b in zip(own["image_name"], own["image"], strict=True)]
    own_columns = ColumnRoles(
        results.path, Batch(range(len(order)), own), {name: (name,) for name in TELLING}
    )
    with_choices = has_choices(table) and any(results.choices())

    def keys(roles: ColumnRoles, images: Sequence[str]) -> list[str]:
        rows = zip(images, roles.questions(), roles.choices(), strict=True)
        return _counted(
            f"{EMBEDDED.sub('', image) if '#' in image else image}: {question}"
            + (f" {choices}" if with_choices else "")
            for image, question, choices in rows
        )

    in_order = keys(own_columns, own["image"])
    return keys(results, images), [in_order[at] for at in np.argsort(order)]


def _counted(keys: Iterable[str]) -> list[str]:
    """A question may be asked twice about one picture."""
    counts: dict[str, int] = {}
    told = []
    for key in keys:
        counts[key] = counts.get(key, 0) + 1
        told.append(key if counts[key] == 1 else f"{key} (asked {counts[key]} times)")
    return told


def _encode(records: Sequence[dict[str, Any]], form: str) -> str:
    if form == ".json":
        return json.dumps(records)
    if form == ".jsonl":
        return "".join(f"{json.dumps(record)}\n" for record in records)
    text = io.StringIO("\ufeff")  # without the mark, Excel does not read UTF-8
    text.seek(1)
    writer = csv.writer(text)
    writer.writerows(records[:1])
    for record in records:
        cells = (
            json.dumps(c, ensure_ascii=False) if isinstance(c, list) else as_text(c)
            for c in record.values()
        )
        writer.writerow(map(spreadsheet_text, cells))
    return text.getvalue()


def _records(path: Path, split: Split) -> Iterator[dict[str, Any]]:
    for_answer = _answer_field(peek(path, {}).columns, str(path)) or KEYS[split.kind][1]
    for batch in read_batches(
        path, Reading({**split.columns, "answer": for_answer}, roles=("answer",))
    ):
        for at, number in enumerate(batch.numbers):
            if at in batch.problems:
                raise PipelineError(f"{path}, row {number}: {batch.problems[at]}.")
            record = batch.record(at)
            if extension(path) in (".csv", ".tsv"):
                record = {name: _unguarded(cell) for name, cell in record.items()}
            yield record


def _unguarded(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and FORMULA.match(cell) else cell
