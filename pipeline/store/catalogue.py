"""A store's two Parquet tables: which names mean which content, and which row holds it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.console import Progress
from pipeline.files import file_hash, replacing
from pipeline.store.layout import INDEX, RECORDS, Layout
from pipeline.threads import map_ahead

UNREADABLE = (OSError, pa.ArrowException, KeyError, TypeError, ValueError)


class Entry(NamedTuple):
    """One name in the index."""

    key: str  # hash of the content
    origin: str  # the folder or file that the name came from
    stamp: str  # size and times: while they hold, the file need not be hashed again


class Record(NamedTuple):
    """A finished shard. Writing its record, last, is what makes a shard count."""

    keys: list[str]
    rows: list[int]
    locations: list[int]
    files: dict[str, tuple[int, str]]  # size and SHA-256


def _write(path: Path, table: pa.Table) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        pq.write_table(table, file, write_page_checksum=True)


def _read(path: Path) -> pa.Table:
    content = pa.BufferReader(path.read_bytes())
    return pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)


def read_index(store: Path) -> dict[str, Entry] | None:
    """None when the index is missing or damaged."""
    try:
        columns = _read(store / INDEX).to_pydict()
        entries = map(Entry, *(columns[field] for field in Entry._fields))
        return dict(zip(columns["name"], entries, strict=True))
    except UNREADABLE:
        return None


def write_index(store: Path, index: Mapping[str, Entry]) -> None:
    names = sorted(index)
    columns = {field: [getattr(index[name], field) for name in names] for field in Entry._fields}
    schema = pa.schema([(field, pa.string()) for field in ("name", *Entry._fields)])
    _write(store / INDEX, pa.table({"name": names, **columns}, schema))


def record_path(store: Path, shard: int) -> Path:
    return store / RECORDS / f"{shard:08d}.parquet"


def write_record(store: Path, shard: int, record: Record) -> None:
    table = pa.table({"key": record.keys, "row": record.rows, "locations": record.locations})
    table = table.replace_schema_metadata({"files": json.dumps(record.files)})
    _write(record_path(store, shard), table)


def read_records(
    store: Path, layout: Layout, thorough: bool
) -> tuple[dict[int, Record], dict[int, str]]:
    """Return the sound shards, and what is wrong with each of the others.

    Sizes are always checked. `thorough` also hashes every byte.
    """

    def check(shard: int) -> Record | str:
        try:
            table = _read(record_path(store, shard))
            files = json.loads(table.schema.metadata[b"files"])
            record = Record(*(table[c].to_pylist() for c in ("key", "row", "locations")), files)
            expected = [(name, *files[name]) for name in layout.shard_files(shard)]
        except UNREADABLE:
            return f"{record_path(store, shard).relative_to(store)} is unreadable"
        for name, size, digest in expected:
            if not (store / name).is_file():
                return f"{name} is missing"
            if (found := (store / name).stat().st_size) != size:
                return f"{name} has {found:,} bytes instead of {size:,}"
            if thorough and file_hash(store / name) != digest:
                return f"{name} fails its checksum"
        return record

    shards = sorted(int(path.stem) for path in (store / RECORDS).glob(f"{'[0-9]' * 8}.parquet"))
    threads = min(8, os.cpu_count() or 1) if thorough else 1
    sound, damaged = {}, {}
    with Progress("Checking", len(shards), "shards") as progress:
        for shard, result in zip(shards, map_ahead(check, shards, threads, 64), strict=True):
            if isinstance(result, str):
                damaged[shard] = result
            else:
                sound[shard] = result
            progress.advance(1)
    return sound, damaged
