"""Results files, in the form that each data set's server takes."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, examples
from pipeline.questions.batches import Reading
from pipeline.questions.cells import as_text, image_of, label_of, parse_choices, shown, text_of
from pipeline.questions.records import glance, read_batches
from pipeline.questions.sources import extension, read_bytes, read_json
from pipeline.questions.table import Split
from pipeline.system.files import write_bytes

# The keys of a question's id and of its answer.
KEYS = {
    "vqa": ("question_id", "answer"),
    "table": ("question_id", "answer"),
    "vizwiz": ("image", "answer"),
    "gqa": ("questionId", "prediction"),
}
MARK = "predicted"  # tells results that carry their questions from a data set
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
        names = set(glance(path, {"answer": "prediction"}, ("id",)).columns)
    except PipelineError:
        return False
    return names in map(set, KEYS.values()) or names >= {*KEYS["table"], MARK}


def write_results(path: Path, split: Split, answers: Sequence[str]) -> None:
    check_name(path)
    id_key, answer_key = KEYS[split.kind]
    ids = split.table["id"].to_pylist()
    if id_key == "question_id" and all(map(PLAIN_INTEGER.fullmatch, ids)):
        ids = list(map(int, ids))
    records = [{id_key: i, answer_key: answer} for i, answer in zip(ids, answers, strict=True)]
    if split.numbered:  # row numbers mean nothing once the table is sorted
        asked = split.table.select(_telling(split)).to_pylist()
        records = [
            record | more | {MARK: True} for record, more in zip(records, asked, strict=True)
        ]
    content = _encode(records, extension(path)).encode()
    packed = path.suffix.lower() == ".gz"
    write_bytes(path, gzip.compress(content, 6, mtime=0) if packed else content)


def read_results(path: Path, split: Split) -> list[str]:
    if extension(path) not in (".jsonl", ".csv") and read_bytes(path, 256).lstrip()[:1] == b"[":
        return align(read_json(path, list), split, str(path))
    return align(_records(path, split), split, str(path))


def align(
    results: Mapping[Any, Any] | Iterable[Mapping[str, Any]], split: Split, source: str
) -> list[str]:
    """The answers in the split's order. There must be exactly one for each of its questions."""
    id_key, answer_key = KEYS[split.kind]
    if isinstance(results, Mapping):
        results = [{id_key: key, answer_key: answer} for key, answer in results.items()]
    records = list(results)
    first = records[0] if records and isinstance(records[0], Mapping) else {}
    by_text = {"image", "question"} <= first.keys() and (split.numbered or id_key not in first)
    telling = [name for name in _telling(split) if name in first] if by_text else []
    if "prediction" in first:  # `predict` leaves the user's own answers under `answer`
        answer_key = "prediction"
    keys, given = [], []
    for number, record in enumerate(records, 1):
        try:
            keys.append(_asked(record, telling) if by_text else label_of(_filled(record[id_key])))
            given.append(as_text(_filled(record[answer_key])))
        except (KeyError, TypeError, ValueError):
            raise PipelineError(
                f"{source}, record {number}: expected '{id_key}' and '{answer_key}', each text "
                f"or a number, and found {shown(record)}."
            ) from None
    wanted, spare = (_keys(table, telling) for table in (split.table, split.unanswered))
    if by_text:
        keys, counted = _counted(keys), _counted(wanted + spare)
        wanted, spare = counted[: len(wanted)], counted[len(wanted) :]
    answers: dict[str, str] = {}
    for number, (key, answer) in enumerate(zip(keys, given, strict=True), 1):
        if key in answers:
            raise PipelineError(f"{source}, record {number}: question {key} is answered twice.")
        answers[key] = answer
    missing = [key for key in wanted if key not in answers]
    if missing or len(answers) != len(wanted) + sum(key in answers for key in spare):
        found = {"missing": missing, "not in the split": sorted(answers.keys() - {*wanted, *spare})}
        problems = [f"{len(odd):,} {how} ({examples(odd)})" for how, odd in found.items() if odd]
        raise PipelineError(
            f"{source} must answer exactly the {len(wanted):,} questions of '{split.name}': "
            f"{'; '.join(problems)}. Check --split and --data."
        )
    return [answers[key] for key in wanted]


def _filled(cell: Any) -> Any:
    if cell is None:
        raise ValueError
    return cell


def _telling(split: Split) -> list[str]:
    """The columns that tell a question from the others where it has no id."""
    has_choices = any(len(chunk.values) for chunk in split.table["choices"].chunks)
    return ["image", "question", "choices"][: 2 + has_choices]


def _asked(record: Mapping[str, Any], telling: Sequence[str]) -> str:
    choices = f" {parse_choices(record['choices'])}" if "choices" in telling else ""
    return f"{image_of(record['image'])}: {text_of(record['question'])}{choices}"


def _keys(table: Any, telling: Sequence[str]) -> list[str]:
    if table is None:
        return []
    if not telling:
        return list(table["id"].to_pylist())
    return [_asked(record, telling) for record in table.select(telling).to_pylist()]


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
    answer_key = KEYS[split.kind][1]
    for_answer = "prediction" if "prediction" in glance(path, {}).columns else answer_key
    for batch in read_batches(path, Reading({"answer": for_answer}, roles=("answer",))):
        for at, number in enumerate(batch.numbers):
            if at in batch.problems:
                raise PipelineError(f"{path}, row {number}: {batch.problems[at]}.")
            record = batch.record(at)
            if extension(path) == ".csv":
                record = {name: _unguarded(cell) for name, cell in record.items()}
            yield record


def _unguarded(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and FORMULA.match(cell) else cell
