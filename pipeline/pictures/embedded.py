"""Pictures inside Parquet tables, as Hugging Face's `datasets` writes them or as plain bytes."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.pictures.formats import looks_like_picture
from pipeline.questions.formats.parquet import holds_bytes, open_parquet, picture_cells
from pipeline.system.console import counted

UNREADABLE = (OSError, ValueError, IndexError, pa.ArrowException)
SNIFFED = 16


def table_shape(path: str) -> tuple[int, int]:
    """How many rows a table has, and how many columns of pictures."""
    with Path(path).open("rb") as file:
        table = open_parquet(file)
        return table.metadata.num_rows, len(_picture_columns(table))


def row_group(path: str, column: int, row: int) -> tuple[range, Iterator[list[bytes]]]:
    """The rows from the start of the group that holds `row`, and their pictures."""
    with Path(path).open("rb") as file:
        table = open_parquet(file)
        metadata, name = table.metadata, _picture_columns(table)[column]

    def cells(group: int) -> Iterator[list[bytes]]:
        with Path(path).open("rb") as file:
            yield from map(_pictures, picture_cells(open_parquet(file, metadata), name, [group]))

    rows = range(0)
    for group in range(metadata.num_row_groups):
        rows = range(rows.stop, rows.stop + metadata.row_group(group).num_rows)
        if row in rows:
            return rows, cells(group)
    raise IndexError(f"it has only {counted(rows.stop, 'row')}")


def _picture_columns(table: pq.ParquetFile) -> list[str]:
    """Sound and video are kept as bytes too, so the first values decide."""
    names = []
    for name in (field.name for field in table.schema_arrow if holds_bytes(field.type)):
        contents = chain.from_iterable(map(_pictures, picture_cells(table, name)))
        if any(map(looks_like_picture, islice(contents, SNIFFED))):
            names.append(name)
    return names


def _pictures(cell: Any) -> list[bytes]:
    """The different ones: chats list the same picture for each turn."""
    if isinstance(cell, list):
        return list(dict.fromkeys(chain.from_iterable(map(_pictures, cell))))
    content = cell["bytes"] if isinstance(cell, dict) else cell
    return [content] if content else []
