"""Checking every byte of a store."""

import math
from contextlib import nullcontext
from typing import Any

from pipeline.encoders.spec import Extraction
from pipeline.store.catalogue import read_index, read_records, record_name
from pipeline.store.folder import Folder
from pipeline.store.layout import GROUP, INDEX, examine_layout
from pipeline.store.metadata import declared_rows
from pipeline.store.reader import damaged_weights


def verify_store(store: Folder, drop_damaged: bool = False) -> dict[str, Any]:
    """`drop_damaged` forgets the bad shards, so that the next writer computes them again."""
    layout, unsound = examine_layout(store)  # before the lock makes a folder
    with store.locked() if drop_damaged else nullcontext():
        index = read_index(store)
        records, bad_shards = read_records(store, layout, math.inf)
        for shard in bad_shards if drop_damaged else ():
            store.delete(record_name(shard))
    if rows := max((record.rows[-1] + 1 for record in records.values()), default=0):
        short = [array for array in layout.arrays if declared_rows(store, layout, array) < rows]
        unsound += [f"{array}/{GROUP}" for array in short]
    damaged = [f"shard {shard}: {problem}" for shard, problem in bad_shards.items()]
    damaged += [f"{name} is missing or changed" for name in unsound]
    if index is None:
        damaged.append(f"{INDEX} is missing or unreadable")
    if isinstance(layout.identity, Extraction):
        weights = damaged_weights(store, layout.identity)
        damaged += [f"{name} is missing or fails its checksum" for name in weights]
    stored = {key for record in records.values() for key in record.keys}
    unfinished = sum(entry.key not in stored for entry in (index or {}).values())
    result = {
        "ok": not damaged and not unfinished,
        "images": len(index or {}) - unfinished,
        "shards": len(records),
        "damaged": damaged,
        "unfinished": unfinished,
    }
    return result | ({"dropped": len(bad_shards)} if drop_damaged else {})
