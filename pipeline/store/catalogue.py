"""A store's two Parquet tables: which names mean which content, and which row holds it."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.store.folder import Folder, Listed
from pipeline.store.layout import INDEX, RECORDS, UNREADABLE, Layout
from pipeline.store.origins import Entry, relocated
from pipeline.system.console import Progress
from pipeline.system.files import printable
from pipeline.system.threads import cores, map_ahead

REMOTE_THREADS = 16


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
    """Raises one of UNREADABLE for a file that is missing or damaged."""
    content = pa.BufferReader(store.read(name))
    try:
        file = pq.ParquetFile(content, page_checksum_verification=True)
        table = file.read(use_threads=False)
        if table.num_rows != file.metadata.num_rows:  # the pages' headers have no checksum
            raise ValueError(name)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(name) from error
    return table


def read_index(store: Folder) -> dict[str, Entry] | None:
    """None when the index is missing or damaged. Origins that moved with the store are followed."""
    try:
        table = _read(store, INDEX)
        names, keys, origins, stamps = (table[c].to_pylist() for c in ("name", *Entry._fields))
        was = (table.schema.metadata or {}).get(b"store", b"").decode()
        if was and store.local and was != printable(store.local):
            origins = relocated(names, origins, was, store.local)
        return dict(zip(names, map(Entry, keys, origins, stamps), strict=True))
    except UNREADABLE:
        return None


def write_index(store: Folder, index: Mapping[str, Entry]) -> None:
    names = sorted(index)
    columns = {field: [getattr(index[name], field) for name in names] for field in Entry._fields}
    fields = [(field, pa.string()) for field in ("name", *Entry._fields)]
    schema = pa.schema(fields, {"store": printable(store.local or "")})
    _write(store, INDEX, pa.table({"name": names, **columns}, schema))


def record_name(shard: int) -> str:
    return f"{RECORDS}/{shard:08d}.parquet"


def write_record(store: Folder, shard: int, record: Record) -> None:
    table = pa.table({"key": record.keys, "row": record.rows, "locations": record.locations})
    table = table.replace_schema_metadata({"files": json.dumps(record.files)})
    _write(store, record_name(shard), table)


def read_records(
    store: Folder, layout: Layout, hashed_bytes: float = 0
) -> tuple[dict[int, Record], dict[int, str]]:
    """Return the sound shards, and what is wrong with each of the others.

    Sizes are always checked. The most recently modified files are hashed too, up to `hashed_bytes`.
    """

    def check(shard: int) -> Record | str:
        try:
            record = _read_record(store, layout, shard)
        except UNREADABLE:
            return f"{record_name(shard)} is unreadable"
        for name, (size, digest) in record.files.items():
            if name not in files:
                return f"{name} is missing"
            if (found := files[name].size) != size:
                return f"{name} has {found:,} bytes instead of {size:,}"
            if name in hashed and store.digest(name) != digest:
                return f"{name} fails its checksum"
        return record

    # Records first: each is written after its files, so a running writer cannot look like damage.
    names = (re.fullmatch(rf"{RECORDS}/([0-9]+)\.parquet", name) for name in store.listing(RECORDS))
    shards = sorted(int(match[1]) for match in names if match)
    files = {name: file for array in layout.arrays for name, file in store.listing(array).items()}
    hashed = _newest(files, hashed_bytes)
    threads = REMOTE_THREADS if store.local is None else min(8, cores()) if hashed else 0
    results = map_ahead(check, shards, threads, 64) if threads else map(check, shards)
    sound, damaged = {}, {}
    with Progress("Checking", len(shards), "shards") as progress:
        for shard, result in zip(shards, results, strict=True):
            if isinstance(result, str):
                damaged[shard] = result
            else:
                sound[shard] = result
            progress.advance(1)
    return sound, damaged


def _read_record(store: Folder, layout: Layout, shard: int) -> Record:
    table = _read(store, record_name(shard))
    listed = json.loads(table.schema.metadata[b"files"])
    files = {name: (int(listed[name][0]), listed[name][1]) for name in layout.shard_files(shard)}
    keys, rows, locations = (table[column].to_pylist() for column in ("key", "row", "locations"))
    first = shard * layout.shard_rows
    if not rows or rows != list(range(first, first + len(rows))):
        raise ValueError(shard)
    return Record(keys, rows, locations, files)


def _newest(files: Mapping[str, Listed], budget: float) -> set[str]:
    chosen = set()
    for name in sorted(files, key=lambda name: -files[name].modified):
        if budget <= 0:
            break
        budget -= files[name].size
        chosen.add(name)
    return chosen
