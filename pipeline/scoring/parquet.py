"""Parquet needs one type for each column before its first row, and users' cells may have any."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.questions.formats.batches import chunks
from pipeline.scoring.writers import Content, text

ROWS_TOGETHER = 8192
OUR_TYPES = dict.fromkeys(("confidence", "probability", "score"), pa.float64())  # the rest are text
OUR_TYPES["answer_was_trained"] = pa.bool_()
UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)


def write_parquet(file: BinaryIO, content: Content) -> None:
    own = _fitting(content, _inferred(content))
    added = [OUR_TYPES.get(name, pa.string()) for name in content.names[len(own) :]]
    schema = pa.schema(zip(content.names, own + added, strict=True))
    with pq.ParquetWriter(file, schema) as writer:
        for columns in _columns(content):
            writer.write_batch(pa.record_batch([*map(_array, columns, schema.types)], schema))


def _columns(content: Content) -> Iterator[list[Sequence[Any]]]:
    return (list(zip(*rows, strict=True)) for rows in chunks(content.records(), ROWS_TOGETHER))


def _array(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        cells = [None if cell is None else text(cell) for cell in cells]
    return pa.array(cells, kind)


def _inferred(content: Content) -> list[pa.DataType]:
    """For each of the user's columns, the type that its cells have together; or text."""
    kinds = [pa.null()] * content.names.index("prediction")
    for columns in _columns(content):
        for at, kind in enumerate(kinds):
            try:
                both = [pa.schema({"": each}) for each in (kind, pa.array(columns[at]).type)]
                kinds[at] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except UNFIT:
                kinds[at] = pa.string()
    return [pa.string() if kind == pa.null() else kind for kind in kinds]


def _fitting(content: Content, inferred: list[pa.DataType]) -> list[pa.DataType]:
    """The first that holds every cell: a Parquet source's own type, the inferred one, or text."""
    given: dict[str, pa.DataType] = {}
    if content.source and content.source.suffix.lower() == ".parquet":
        with suppress(*UNFIT), content.source.open("rb") as file:
            given = {field.name: field.type for field in pq.read_schema(file)}
    pairs = zip(content.names, inferred, strict=False)
    options = [[k for k in (given.get(n, kind), kind) if _can_write(k)] for n, kind in pairs]
    for columns in _columns(content):
        options = [[k for k in kinds if _holds(k, columns[at])] for at, kinds in enumerate(options)]
    return [[*kinds, pa.string()][0] for kinds in options]


def _can_write(kind: pa.DataType) -> bool:
    with suppress(*UNFIT):  # as for an object with no fields
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"": kind})).close()
        return True
    return False


def _holds(kind: pa.DataType, cells: Sequence[Any]) -> bool:
    is_not_text = (
        pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_nested(kind)
    )
    if is_not_text and any(isinstance(cell, str) for cell in cells):
        return False  # an embedded picture's path has taken the place of its bytes
    with suppress(*UNFIT):
        _array(cells, kind)
        return True
    return False
