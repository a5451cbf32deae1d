"""A store's two Parquet tables: which names mean which content, and which row holds it."""

import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.store.folder import Folder
from pipeline.store.layout import INDEX, RECORDS, Layout
from pipeline.system.console import Progress
from pipeline.system.threads import map_ahead

UNREADABLE = (KeyError, TypeError, ValueError)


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


def _write(store: Folder, name: str, table: pa.Table) -> None:
    content = pa.BufferOutputStream()
    pq.write_table(table, content, write_page_checksum=True)
    store.write(name, content.getvalue().to_pybytes())


def _read(store: Folder, name: str) -> pa.Table:
    """Raises ValueError for a file that is missing or damaged."""
    try:
        content = pa.BufferReader(store.read(name))
    except FileNotFoundError as error:
        raise ValueError(name) from error
    try:
        return pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(name) from error


def read_index(store: Folder) -> dict[str, Entry] | None:
    """None when the index is missing or damaged."""
    try:
        columns = _read(store, INDEX).to_pydict()
        entries = map(Entry, *(columns[field] for field in Entry._fields))
        return dict(zip(columns["name"], entries, strict=True))
    except UNREADABLE:
        return None


def write_index(store: Folder, index: Mapping[str, Entry]) -> None:
    names = sorted(index)
    columns = {field: [getattr(index[name], field) for name in names] for field in Entry._fields}
    schema = pa.schema([(field, pa.string()) for field in ("name", *Entry._fields)])
    _write(store, INDEX, pa.table({"name": names, **columns}, schema))


def record_name(shard: int) -> str:
    return f"{RECORDS}/{shard:08d}.parquet"


def write_record(store: Folder, shard: int, record: Record) -> None:
    table = pa.table({"key": record.keys, "row": record.rows, "locations": record.locations})
    table = table.replace_schema_metadata({"files": json.dumps(record.files)})
    _write(store, record_name(shard), table)


def read_records(
    store: Folder, layout: Layout, thorough: bool
) -> tuple[dict[int, Record], dict[int, str]]:
    """Return the sound shards, and what is wrong with each of the others.

    Sizes are always checked. `thorough` also hashes every byte.
    """

    def check(shard: int) -> Record | str:
        try:
            table = _read(store, record_name(shard))
            files = json.loads(table.schema.metadata[b"files"])
            columns = table.to_pydict()
            record = Record(columns["key"], columns["row"], columns["locations"], files)
            expected = [(name, *files[name]) for name in layout.shard_files(shard)]
        except UNREADABLE:
            return f"{record_name(shard)} is unreadable"
        for name, size, digest in expected:
            if name not in sizes:
                return f"{name} is missing"
            if (found := sizes[name]) != size:
                return f"{name} has {found:,} bytes instead of {size:,}"
            if thorough and store.digest(name) != digest:
                return f"{name} fails its checksum"
        return record

    # Records first: each is written after its files, so a running writer cannot look like damage.
    names = (re.fullmatch(rf"{RECORDS}/([0-9]+)\.parquet", name) for name in store.sizes(RECORDS))
    shards = sorted(int(match[1]) for match in names if match)
    sizes = {name: size for array in layout.arrays for name, size in store.sizes(array).items()}
    threads = min(8, os.cpu_count() or 1)
    sound, damaged = {}, {}
    with Progress("Checking", len(shards), "shards") as progress:
        for shard, result in zip(shards, map_ahead(check, shards, threads, 64), strict=True):
            if isinstance(result, str):
                damaged[shard] = result
            else:
                sound[shard] = result
            progress.advance(1)
    return sound, damaged
