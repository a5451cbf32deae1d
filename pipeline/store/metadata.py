"""Each array's zarr.json. zarr makes it in memory, and the store's folder then writes it.

zarr's own stores neither sync a file to disk nor stop a writer that has lost its lock.
"""

from typing import Any

import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.core.buffer import cpu

from pipeline.store.folder import Folder
from pipeline.store.layout import GROUP, UNREADABLE, Layout

AXES = {"features": ("image", "location", "channel"), "ranges": ("image", "low_step", "channel")}


def _array(files: dict[str, Any], layout: Layout, name: str, rows: int) -> zarr.Array:
    dtype, shape = layout.arrays[name]
    return zarr.create_array(
        files,
        shape=(rows, *shape),
        dtype=dtype,
        chunks=(1, *shape),
        shards=(layout.shard_rows, *shape),
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=AXES[name],
    )


def declare_rows(store: Folder, layout: Layout, name: str, rows: int) -> None:
    _array(files := dict[str, Any](), layout, name, rows)
    store.write(f"{name}/{GROUP}", files[GROUP].to_bytes())


def declared_rows(store: Folder, layout: Layout, name: str) -> int:
    """An array's length for other Zarr readers, or -1 if its zarr.json is missing or changed."""
    try:
        content = cpu.Buffer.from_bytes(store.read(f"{name}/{GROUP}"))
        found = zarr.open_array({GROUP: content}, zarr_format=3, mode="r")
        expected = _array({}, layout, name, found.shape[0])
    except UNREADABLE:
        return -1
    free = {"attributes": None, "dimension_names": None}  # earlier releases wrote neither
    same = found.metadata.to_dict() | free == expected.metadata.to_dict() | free
    return found.shape[0] if same else -1
