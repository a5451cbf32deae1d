"""Writing the arrays. zarr makes each in memory, and the store's folder then writes it.

zarr's own stores neither sync a file to disk nor stop a writer that has lost its lock.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.core.buffer import cpu

from pipeline.store.catalogue import Record
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder
from pipeline.store.layout import GROUP, UNREADABLE, Layout

Row = tuple[str, list[NDArray]]  # a key, and its part of each array

AXES = {"features": ("image", "location", "channel"), "ranges": ("image", "low_step", "channel")}


def _in_memory(layout: Layout, name: str, rows: int) -> tuple[zarr.Array, dict[str, Any]]:
    (dtype, shape), files = layout.arrays[name], dict[str, Any]()
    array = zarr.create_array(
        files,
        shape=(rows, *shape),
        dtype=dtype,
        chunks=(1, *shape),
        shards=(layout.shard_rows, *shape),
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=AXES[name],
        config={"write_empty_chunks": True},  # so that a missing chunk is always damage
    )
    return array, files


def rows_of(keys: Sequence[str], coded: Coded) -> Iterator[Row]:
    arrays = [part.numpy() for part in coded if part is not None]
    return ((key, [array[position] for array in arrays]) for position, key in enumerate(keys))


def write_shard(store: Folder, layout: Layout, shard: int, rows: Sequence[Row]) -> Record:
    """Each file is replaced whole, so this is safe to run twice. It counts once it is recorded."""
    first, written = shard * layout.shard_rows, {}
    for part, (name, file) in enumerate(zip(layout.arrays, layout.shard_files(shard), strict=True)):
        array, files = _in_memory(layout, name, len(rows))
        values = np.zeros(array.shape, array.dtype)
        for image, (_, parts) in zip(values, rows, strict=True):
            image[: len(parts[part])] = parts[part]  # a list of boxes may be shorter
        array[:] = values
        store.write(file, content := files["c.0.0.0"].to_bytes())
        written[file] = len(content), hashlib.sha256(content).hexdigest()
    keys, locations = [key for key, _ in rows], [len(parts[0]) for _, parts in rows]
    return Record(keys, list(range(first, first + len(rows))), locations, written)


def declare_rows(store: Folder, layout: Layout, name: str, rows: int) -> None:
    store.write(f"{name}/{GROUP}", _in_memory(layout, name, rows)[1][GROUP].to_bytes())


def declared_rows(store: Folder, layout: Layout, name: str) -> int:
    """An array's length for other Zarr readers, or -1 if its zarr.json is missing or changed."""
    try:
        content = cpu.Buffer.from_bytes(store.read(f"{name}/{GROUP}"))
        found = zarr.open_array({GROUP: content}, zarr_format=3, mode="r")
        expected = _in_memory(layout, name, found.shape[0])[0]
    except UNREADABLE:
        return -1
    free = {"attributes": None, "dimension_names": None}  # earlier releases wrote neither
    same = found.metadata.to_dict() | free == expected.metadata.to_dict() | free
    return found.shape[0] if same else -1
