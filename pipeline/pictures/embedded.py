"""Pictures inside Parquet tables, as Hugging Face's `datasets` writes them or as plain bytes."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.pictures.formats import looks_like_picture

UNREADABLE = (OSError, ValueError, IndexError, pa.ArrowException)
ROWS_AT_ONCE, SNIFFED = 8, 16


def table_shape(path: str) -> tuple[int, int]:
    """How many rows a table has, and how many columns of pictures."""
    with Path(path).open("rb") as file:
        table = _open(file)
        return table.metadata.num_rows, len(_picture_columns(table))


def row_group(path: str, column: int, row: int) -> tuple[range, Iterator[list[bytes]]]:
    """The rows from the start of the group that holds `row`, and their pictures."""
    with Path(path).open("rb") as file:
        table = _open(file)
        metadata, name = table.metadata, _picture_columns(table)[column]

    def cells(group: int) -> Iterator[list[bytes]]:
        with Path(path).open("rb") as file:
            yield from _cells(_open(file, metadata), name, [group])

    rows = range(0)
    for group in range(metadata.num_row_groups):
        rows = range(rows.stop, rows.stop + metadata.row_group(group).num_rows)
        if row in rows:
            return rows, cells(group)
    raise IndexError(f"it has only {rows.stop:,} rows")


def _open(file: BinaryIO, metadata: Any = None) -> pq.ParquetFile:
    # With a buffer Arrow holds a page at a time; without, a whole row group, which may be the file.
    return pq.ParquetFile(file, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


def _picture_columns(table: pq.ParquetFile) -> list[str]:
    """Sound and video are kept as bytes too, so the first values decide."""
    groups, names = range(table.metadata.num_row_groups), []
    for field in table.schema_arrow:
        if _holds_bytes(field.type):
            cells = chain.from_iterable(_cells(table, field.name, [group]) for group in groups)
            if any(map(looks_like_picture, islice(chain.from_iterable(cells), SNIFFED))):
                names.append(field.name)
    return names


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and _holds_bytes(field.type) for field in kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _cells(table: pq.ParquetFile, name: str, groups: list[int]) -> Iterator[list[bytes]]:
    for batch in table.iter_batches(ROWS_AT_ONCE, groups, [name], use_threads=False):
        yield from map(_pictures, batch.column(0).to_pylist())


def _pictures(cell: Any) -> list[bytes]:
    """The different ones: chats list the same picture for each turn."""
    if isinstance(cell, list):
        return list(dict.fromkeys(chain.from_iterable(map(_pictures, cell))))
    content = cell["bytes"] if isinstance(cell, dict) else cell
    return [content] if content else []
