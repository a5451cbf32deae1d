"""Checking a store without changing it."""

from typing import Any

from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.store.catalogue import read_index, read_records
from pipeline.store.folder import Folder
from pipeline.store.layout import INDEX, WEIGHTS, read_layout
from pipeline.store.reader import stored_weights


def verify_store(store: Folder) -> dict[str, Any]:
    layout, index = read_layout(store), read_index(store)
    records, bad_shards = read_records(store, layout, thorough=True)
    damaged = [f"shard {shard}: {problem}" for shard, problem in bad_shards.items()]
    if index is None:
        damaged.append(f"{INDEX} is missing or unreadable")
    if isinstance(layout.identity, Extraction):
        try:
            stored_weights(store, layout.identity)
        except PipelineError:
            damaged.append(f"{WEIGHTS} is missing or fails its checksum")
    stored = {key for record in records.values() for key in record.keys}
    unfinished = sum(entry.key not in stored for entry in (index or {}).values())
    return {
        "ok": not damaged and not unfinished,
        "images": len(index or {}) - unfinished,
        "shards": len(records),
        "damaged": damaged,
        "unfinished": unfinished,
    }
