"""The files of a shard, as Zarr's sharding codec lays them out.

Each image is one zstd frame and its CRC-32C. A file ends with every image's offset and length,
and their CRC-32C. zarr itself takes twice the CPU to write them, on one thread that a GPU would
wait for, and 30 times as much to read a batch. It also reads a lost chunk as zeros.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import accumulate

import google_crc32c
import numpy as np
import zstandard
from numpy.typing import NDArray

from pipeline.store.catalogue import Record
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout
from pipeline.system.threads import cores

Row = tuple[str, list[NDArray]]  # a key, and its part of each array
Wanted = list[tuple[int, NDArray]]  # positions in a shard, and where each image is to go

REMOTE_READERS = 32
ROWS_A_THREAD = 8  # on a disk, fewer are not worth waking a thread for
LONGEST_RUN = 16  # neighbouring rows fetched in one request
KEPT_BYTES = 128 << 20  # of remote `ranges`: they are small, yet would be half of all requests
ABSENT = 2**64 - 1
DAMAGE = (FileNotFoundError, LookupError, ValueError, zstandard.ZstdError)


def _checksum(content: bytes) -> bytes:
    return int(google_crc32c.value(content)).to_bytes(4, "little")


def _checked(content: bytes) -> bytes:
    if not (body := content[:-4]) or _checksum(body) != content[-4:]:
        raise ValueError("wrong checksum")
    return body


def rows_of(keys: Sequence[str], coded: Coded) -> Iterator[Row]:
    arrays = [part.numpy() for part in coded if part is not None]
    return ((key, [array[position] for array in arrays]) for position, key in enumerate(keys))


def write_shard(folder: Folder, layout: Layout, shard: int, rows: Sequence[Row]) -> Record:
    """Each file is replaced whole, so this is safe to run twice. It counts once it is recorded."""
    first, files, compressor = shard * layout.shard_rows, {}, zstandard.ZstdCompressor(level=1)
    arrays = zip(layout.arrays.values(), layout.shard_files(shard), strict=True)
    for part, ((dtype, shape), name) in enumerate(arrays):
        spans, pieces, end = np.full((layout.shard_rows, 2), ABSENT, "<u8"), [], 0
        for position, (_, parts) in enumerate(rows):
            image = np.zeros(shape, dtype)
            image[: len(parts[part])] = parts[part]  # a list of boxes may be shorter
            pieces += [frame := compressor.compress(image.data), _checksum(frame)]
            spans[position] = end, len(frame) + 4
            end += len(frame) + 4
        content = b"".join([*pieces, spans.tobytes(), _checksum(spans.tobytes())])
        folder.write(name, content)
        files[name] = len(content), hashlib.sha256(content).hexdigest()
    keys, locations = [key for key, _ in rows], [len(parts[0]) for _, parts in rows]
    return Record(keys, list(range(first, first + len(rows))), locations, files)


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "store")


class ShardReader:
    """Reads rows by byte range. Each file's index is fetched once."""

    def __init__(self, folder: Folder, layout: Layout, sizes: Mapping[str, int]) -> None:
        self._folder, self._layout, self._sizes = folder, layout, sizes
        self._spans: dict[str, NDArray] = {}
        self._kept: dict[str, bytes] = {}
        small = [name for name in sizes if folder.local is None and name.startswith("ranges/")]
        totals = zip(small, accumulate(sizes[name] for name in small), strict=True)
        self._to_keep = {name for name, total in totals if total <= KEPT_BYTES}

    def read(self, rows: Sequence[int]) -> tuple[list[NDArray], list[str]]:
        """Each array's rows, and the damaged files. If there are any, the rows are worthless."""
        arrays = self._layout.arrays.values()
        batch = [np.empty((len(rows), *shape), dtype) for dtype, shape in arrays]
        tasks = [
            (name, [(position, array[at]) for position, at in run])
            for shard, run in self._runs(rows)
            for name, array in zip(self._layout.shard_files(shard), batch, strict=True)
        ]
        if self._folder.local is None:
            pool = _pool(os.getpid(), REMOTE_READERS)
            list(pool.map(self._prepare, {name for name, _ in tasks} - self._spans.keys()))
            damaged = list(pool.map(self._fill, ([task] for task in tasks)))
        elif (threads := min(cores(), len(rows) // ROWS_A_THREAD)) > 1:
            step = -(-len(tasks) // threads)
            shares = (tasks[start : start + step] for start in range(0, len(tasks), step))
            damaged = list(_pool(os.getpid(), cores()).map(self._fill, shares))
        else:
            damaged = [self._fill(tasks)]
        return batch, sorted({name for names in damaged for name in names})

    def _runs(self, rows: Sequence[int]) -> list[tuple[int, list[tuple[int, int]]]]:
        """Neighbours within a shard: its number, and their places in it and in the batch."""
        runs: list[tuple[int, list[tuple[int, int]]]] = []
        longest, previous = 1 if self._folder.local else LONGEST_RUN, 0
        for row, at in sorted(zip(rows, range(len(rows)), strict=True)):
            shard, position = divmod(row, self._layout.shard_rows)
            if (
                not runs
                or runs[-1][0] != shard
                or row > previous + 1
                or len(runs[-1][1]) >= longest
            ):
                runs.append((shard, []))
            runs[-1][1].append((position, at))
            previous = row
        return runs

    def _prepare(self, name: str) -> None:
        """Fetch a file's index, unless it is damaged."""
        length = 16 * self._layout.shard_rows + 4
        with suppress(*DAMAGE):
            if name in self._to_keep:
                self._kept[name] = self._folder.read(name)
            content = self._range(name, max(0, self._sizes[name] - length), length)
            self._spans[name] = np.frombuffer(_checked(content), "<u8").reshape(-1, 2)

    def _range(self, name: str, start: int, length: int) -> bytes:
        if name in self._kept:
            return self._kept[name][start : start + length]
        return self._folder.read_range(name, start, length)

    def _fill(self, tasks: Sequence[tuple[str, Wanted]]) -> list[str]:
        damaged, decompressor = [], zstandard.ZstdDecompressor()  # threads cannot share one
        for name, wanted in tasks:
            if name not in self._spans:
                self._prepare(name)
            try:
                self._fill_run(name, wanted, decompressor)
            except DAMAGE:
                damaged.append(name)
        return damaged

    def _fill_run(
        self, name: str, wanted: Wanted, decompressor: zstandard.ZstdDecompressor
    ) -> None:
        spans = [self._spans[name][position].tolist() for position, _ in wanted]
        first, end = min(spans)[0], sum(max(spans))
        if end > self._sizes[name]:
            raise ValueError("past the end")
        content = self._range(name, first, end - first)
        for (start, length), (_, target) in zip(spans, wanted, strict=True):
            # Straight into the batch, without holding the interpreter's lock.
            chunk = _checked(content[start - first : start - first + length])
            frame = decompressor.stream_reader(chunk)
            if frame.readinto(target.data) != target.nbytes or frame.read(1):
                raise ValueError("wrong length")
