"""Finding the records in JSON and in JSON Lines."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Raw

from pipeline.errors import PipelineError
from pipeline.questions.formats.batches import Batch, Numbered, Reading, chunks
from pipeline.questions.formats.files import (
    CONTAINER,
    decode_json,
    extension,
    opened_text,
    read_json,
)
from pipeline.questions.formats.headers import row_batches
from pipeline.questions.formats.nested import unfold
from pipeline.questions.splits import split_in

LONGEST_FIRST_LINE = 1 << 24
MAX_DEPTH = 3


def json_batches(path: Path, reading: Reading) -> Iterator[Batch]:
    records = _lines(path, reading) if _has_lines(path) else _document(path, reading)
    first = list(islice(records, 1))
    if first and isinstance(first[0][1], list):
        yield from row_batches(chain(first, records), reading)
        return
    for chunk in chunks(filter(_is_live, chain(first, records)), reading.batch_size):
        yield Batch.of(chunk)


def _is_live(numbered: Numbered) -> bool:
    """RSVQA lists every question in every split, and marks those of the others inactive."""
    record = numbered[1]
    if not isinstance(record, dict):
        return True
    if record.get("active") is False and record.keys() <= {"id", "active"}:
        return False
    return any(value is not None and value != "" for value in record.values())


def _decoded(content: Any, reading: Reading) -> Any:
    try:
        return decode_json(content, spelt=reading.extent != "all")
    except ValueError as error:
        return error


def _has_lines(path: Path) -> bool:
    with opened_text(path) as file:
        lines = list(
            islice(filter(str.strip, iter(lambda: file.readline(LONGEST_FIRST_LINE), "")), 2)
        )
    if len(lines) == 1 and extension(path) in (".jsonl", ".ndjson"):
        return lines[0].lstrip().startswith("{")
    if len(lines) < 2 or len(lines[0]) == LONGEST_FIRST_LINE:
        return False
    # In a file that is named for them, the first line may be the bad one.
    tried = lines if extension(path) != ".json" and lines[0].strip() != "[" else lines[:1]
    return any(isinstance(_decoded(line.encode(), Reading({})), dict | list) for line in tried)


def _lines(path: Path, reading: Reading) -> Iterator[Numbered]:
    with opened_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, _decoded(line.encode(), reading)


def _document(path: Path, reading: Reading) -> Iterator[Numbered]:
    top = read_json(path, CONTAINER)
    try:
        records = _records(top, reading, 1) or _likeliest(top, reading)
        yield from enumerate(records, 1)
    except ValueError as error:
        raise PipelineError(f"{path} is not the JSON that was expected: {error}.") from None


def _opens(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])


def _holds(raw: Raw, reading: Reading) -> bool:
    record = _decoded(raw, reading)
    if isinstance(record, list):
        return any(reading.fits(b.columns) for b in row_batches([(1, record)], reading))
    return isinstance(record, dict) and reading.marks(unfold(record, reading)[0])


def _records(top: Any, reading: Reading, depth: int) -> Iterator[Any] | None:
    """The records that a list or an object holds, if it holds any."""
    if isinstance(top, list):
        # The first of RSVQA's may be inactive.
        found = depth == 1 or any(
            _holds(raw, reading) for raw in top[:3] + top[-3:] + top[::50][:200]
        )
        return (_decoded(raw, reading) for raw in top) if found else None
    if reading.fits(top) and not _is_wrapper(top, reading):
        return _record_or_columns(
            {key: _decoded(raw, reading) for key, raw in top.items()}, reading
        )
    if (
        top
        and all(_opens(raw) == b"{" for raw in top.values())
        and _holds(next(iter(top.values())), reading)
    ):
        return (_keyed(key, _decoded(raw, reading), reading, "id") for key, raw in top.items())
    if depth == MAX_DEPTH:
        return None
    inner = {
        key: records
        for key, raw in top.items()
        if _opens(raw) in b"[{"
        and (records := _records(decode_json(raw, CONTAINER), reading, depth + 1))
    }
    if len(inner) < 2:
        return next(iter(inner.values()), None)
    role = "split" if all(map(split_in, inner)) else "image"
    return (_keyed(key, r, reading, role) for key, records in inner.items() for r in records)


def _is_wrapper(top: dict[str, Raw], reading: Reading) -> bool:
    """{"images": [...], "questions": [{...}]} has our fields' names, and is no record."""
    raw = top[reading.fields(top)[reading.roles[-1]][0]]
    return _opens(raw) == b"[" and any(_opens(r) == b"{" for r in decode_json(raw, CONTAINER)[:1])


def _record_or_columns(top: dict[str, Any], reading: Reading) -> Iterator[Any]:
    """One record; or a list or an object for each column, as pandas writes a table."""
    marking = top[reading.fields(top)[reading.roles[-1]][0]]
    if isinstance(marking, dict):
        columns = {name: cells for name, cells in top.items() if isinstance(cells, dict)}
        return ({name: cells.get(row) for name, cells in columns.items()} for row in marking)
    if not isinstance(marking, list):
        return iter([top])
    alike = {n: c for n, c in top.items() if isinstance(c, list) and len(c) == len(marking)}
    return (top | {n: cells[row] for n, cells in alike.items()} for row in range(len(marking)))


def _keyed(key: str, record: Any, reading: Reading, role: str) -> Any:
    """The key that a record stood under fills a role that the record leaves open."""
    if not isinstance(record, dict):
        return record
    fields = reading.fields(record)
    if role == "id" and "image" not in fields and "image" in reading.roles:
        role = "image"
    return record if role in fields else {role: key} | record


def _likeliest(top: dict[str, Raw], reading: Reading) -> Iterator[Any]:
    """With no field known, the largest list: a refusal should show the fields of its records."""
    lists = [raw for raw in top.values() if _opens(raw) == b"["]
    raws = decode_json(max(lists, key=len), CONTAINER) if lists else top.values()
    if raws and all(_opens(raw) in b"[{" for raw in raws):
        return (_decoded(raw, reading) for raw in raws)
    return iter([dict.fromkeys(top, "?")])
