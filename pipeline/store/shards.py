"""Writing one shard's arrays. The coordinator and dask's workers both do it through here."""

import errno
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
        try:
            opened = layout.open_array(folder, array, end)
            opened[first:end].write(block, can_reference_source_data_indefinitely=True).result()
        except ValueError as error:
            code = errno.ENOSPC if "No space left" in str(error) else errno.EIO
            raise OSError(code, str(error).partition(" [")[0], f"{folder}/{name}") from error
        files[name] = folder.checksum(name)
    keys, locations = [key for key, _ in rows], [len(parts[0]) for _, parts in rows]
    return Record(keys, list(range(first, end)), locations, files)
