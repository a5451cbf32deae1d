"""Writing one shard's arrays. The coordinator and dask's workers both do it through here."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.store.catalogue import Record
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout

Row = tuple[str, list[NDArray]]  # a key, and its part of each array


def rows_of(keys: Sequence[str], coded: Coded) -> Iterator[Row]:
    arrays = [part.numpy() for part in coded if part is not None]
    return ((key, [array[position] for array in arrays]) for position, key in enumerate(keys))


def write_shard(folder: Folder, layout: Layout, shard: int, rows: Sequence[Row]) -> Record:
    """Each file is replaced whole, so this is safe to run twice. It counts once it is recorded."""
    first = shard * layout.shard_rows
    end, files = first + len(rows), {}
    arrays = zip(layout.arrays.items(), layout.shard_files(shard), strict=True)
    for position, ((array, (dtype, shape)), name) in enumerate(arrays):
        block = np.zeros((len(rows), *shape), dtype)
        for target, (_, parts) in zip(block, rows, strict=True):
            target[: len(parts[position])] = parts[position]
        # Encoded in memory. On a real store, tensorstore would first try to merge a short shard
        # with what is there, through conditional writes that not every S3 server honours.
        opened = layout.open_array({"driver": "memory"}, array, end)
        opened[first:end].write(block, can_reference_source_data_indefinitely=True).result()
        content = opened.kvstore.read(name.removeprefix(f"{array}/")).result().value
        folder.write(name, content)
        files[name] = len(content), hashlib.sha256(content).hexdigest()
    keys, locations = [key for key, _ in rows], [len(parts[0]) for _, parts in rows]
    return Record(keys, list(range(first, end)), locations, files)
