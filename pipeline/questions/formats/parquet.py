"""Parquet, as Hugging Face's `datasets` writes it too: with pictures inside, and class labels."""

from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from pipeline.errors import PipelineError
from pipeline.questions.cells import Embedded
from pipeline.questions.formats.batches import Batch, Reading
from pipeline.questions.formats.files import decode_json, opened
from pipeline.system.hashes import content_key

PICTURES_AT_ONCE = 8


def open_parquet(file: IO[bytes], metadata: Any = None) -> Any:
    import pyarrow.parquet as pq

    # With a buffer Arrow holds a page at a time; without, a whole row group, which may be the file.
    return pq.ParquetFile(file, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


def parquet_batches(path: Path, reading: Reading) -> Iterator[Batch]:
    try:
        with opened(path) as handle:  # Arrow itself opens no path that is not UTF-8
            yield from _batches(open_parquet(handle), reading)
    except (pa.ArrowException, ValueError) as error:
        raise PipelineError(f"Cannot read {path} as Parquet: {error}") from None


def _batches(file: Any, reading: Reading) -> Iterator[Batch]:
    schema = file.schema_arrow
    fields = reading.fields(schema.names)
    used = {name for names in fields.values() for name in names}
    pictures: dict[str, Iterator[Any]] = {
        field.name: map(_digest, picture_cells(file, field.name))
        if field.name in used and reading.extent != "peek"
        else repeat(None)
        for field in schema
        if holds_bytes(field.type)
    }
    whole = reading.extent == "all" or not reading.marks(schema.names)
    read = [name for name in schema.names if name not in pictures and (whole or name in used)]
    labels, done = _class_labels(schema), 0
    for batch in file.iter_batches(reading.batch_size, columns=read, use_threads=False):
        columns = dict.fromkeys(schema.names, [None] * len(batch))
        for name, column in zip(batch.schema.names, batch, strict=True):
            columns[name] = _cells(column, labels.get(name), reading.extent != "all")
        columns |= {name: list(islice(cells, len(batch))) for name, cells in pictures.items()}
        yield Batch(range(done + 1, done + len(batch) + 1), dict(columns))
        done += len(batch)
    if not done:
        yield Batch([], dict.fromkeys(schema.names, ()))


def arrow_records(batch: Any, schema: Any) -> list[dict[str, Any]]:
    """The rows of an Arrow table, whose `schema` may name its class labels."""
    labels = _class_labels(schema)
    columns = {name: _cells(batch[name], labels.get(name)) for name in batch.schema.names}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _cells(column: Any, classes: list[str] | None, spelt: bool = True) -> list[Any]:
    if spelt and pa.types.is_floating(column.type):
        # Whole numbers that pandas made floats, to hold a gap, come back as "2" from Arrow.
        return [None if cell == "nan" else cell for cell in column.cast("string").to_pylist()]
    cells = column.to_pylist()
    return list(cells) if classes is None else [_label(cell, classes) for cell in cells]


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def picture_cells(file: Any, name: str, groups: list[int] | None = None) -> Iterator[Any]:
    for batch in file.iter_batches(PICTURES_AT_ONCE, groups, [name], use_threads=False):
        yield from batch[0].to_pylist()


def _digest(cell: Any) -> Any:
    if isinstance(cell, list):
        return list(map(_digest, cell))
    content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if not isinstance(content, bytes) or not content:
        return path
    return Embedded(content_key(content), path)


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """The names of each column that holds a class's number, or a list of them."""
    labels = {}
    described = decode_json((schema.metadata or {}).get(b"huggingface", b"{}"))
    match described:
        case {"info": {"features": dict(features)}}:
            for name, feature in features.items():
                match feature:
                    case (
                        {"names": list(names)}
                        | {"feature": {"names": list(names)}}
                        | [{"names": list(names)}]
                    ):
                        labels[name] = names
    return labels


def _label(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_label(item, names) for item in cell]
    if not isinstance(cell, int):
        return cell
    if cell >= len(names):
        raise ValueError(f"it has the class {cell}, and names only {len(names)} classes.")
    return names[cell] if cell >= 0 else None  # -1 hides a test set's answers
