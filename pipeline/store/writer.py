"""Adding to a store. One process writes at a time, and a crash at any point loses no shard."""

import errno
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.console import say
from pipeline.errors import PipelineError, differences, examples
from pipeline.files import file_hash, locked, write_json
from pipeline.store import catalogue
from pipeline.store.catalogue import Entry, Record
from pipeline.store.coding import Coded
from pipeline.store.identity import describe
from pipeline.store.layout import GROUP, INDEX, Layout, is_store, read_layout, write_layout


@contextmanager
def writing(path: Path, layout: Layout) -> Iterator["StoreWriter"]:
    """Lock the store, creating it if need be, and drop whatever is damaged or unfinished."""
    if path.is_dir() and not is_store(path):
        foreign = [p.name for p in path.iterdir() if p.name != INDEX and p.name[0] != "."]
        if set(foreign) - {"lost+found"} and not is_store(path):
            raise PipelineError(
                f"{path} is not a feature store, and already holds {examples(foreign)}. "
                "Choose a new or empty folder with --features."
            )
    with locked(path), ThreadPoolExecutor(1) as pool:
        if not is_store(path):
            catalogue.write_index(path, {})
            write_layout(path, layout)
        existing = read_layout(path)
        if changed := differences(describe(existing.identity), describe(layout.identity)):
            raise PipelineError(
                f"The store {path} was made with other settings:{changed}\n"
                "Repeat its settings to add to it, or choose another --features path."
            )
        writer = StoreWriter(path, existing, pool)
        try:
            yield writer
        except (KeyboardInterrupt, PipelineError):
            with suppress(OSError):  # keep what is already computed, if the disk allows
                writer.flush()
            raise
        writer.flush()


class StoreWriter:
    """Gathers rows into shards, and writes each on a thread while the next one fills."""

    def __init__(self, path: Path, layout: Layout, pool: ThreadPoolExecutor) -> None:
        self.path, self.layout, self._pool = path, layout, pool
        records, damaged = catalogue.read_records(path, layout, thorough=True)
        #: The content that has features, or is about to.
        self.keys = {key for record in records.values() for key in record.keys}
        index = catalogue.read_index(path)
        if index is None:
            say(f"Rebuilding {path / INDEX}. Extract any other folders of this store again too.")
            catalogue.write_index(path, {})
        self.index = index or {}
        # A number is never used twice, so that a reader with older records cannot be misled.
        self._next = max(
            -(-self._declared_rows() // layout.shard_rows),
            0,
            *(shard + 1 for shard in (*records, *damaged)),
        )
        self._declare(max((r.rows[-1] + 1 for r in records.values()), default=0))
        for shard, problem in damaged.items():
            say(f"Shard {shard} is damaged ({problem}); its images will be computed again.")
            catalogue.record_path(path, shard).unlink()
        self._sweep({name for record in records.values() for name in record.files})
        self._rows: list[tuple[str, list[NDArray]]] = []
        self._writing: Future[None] | None = None

    def name(self, entries: dict[str, Entry]) -> None:
        """Add names to the index. A name counts once its content has a row."""
        if any(self.index.get(name) != entry for name, entry in entries.items()):
            self.index |= entries
            catalogue.write_index(self.path, self.index)

    def forget(self, names: Sequence[str]) -> None:
        if names:
            for name in names:
                del self.index[name]
            catalogue.write_index(self.path, self.index)

    def add(self, keys: Sequence[str], coded: Coded) -> None:
        arrays = [part.numpy() for part in coded if part is not None]
        for position, key in enumerate(keys):
            self._rows.append((key, [array[position] for array in arrays]))
            self.keys.add(key)
            if len(self._rows) == self.layout.shard_rows:
                self._submit()

    def flush(self) -> None:
        if self._rows:
            self._submit()
        self._wait()

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _submit(self) -> None:
        self._wait()
        rows, self._rows, shard = self._rows, [], self._next
        self._next += 1
        self._writing = self._pool.submit(self._write, shard, rows)

    def _write(self, shard: int, rows: list[tuple[str, list[NDArray]]]) -> None:
        first = shard * self.layout.shard_rows
        end = first + len(rows)
        self._declare(end)
        files = {}
        arrays = zip(self.layout.arrays.items(), self.layout.shard_files(shard), strict=True)
        for position, ((array, (dtype, shape)), name) in enumerate(arrays):
            block = np.zeros((len(rows), *shape), dtype)
            for target, (_, parts) in zip(block, rows, strict=True):
                target[: len(parts[position])] = parts[position]
            try:
                opened = self.layout.open_array(self.path, array, end)
                opened[first:end].write(block, can_reference_source_data_indefinitely=True).result()
            except ValueError as error:
                code = errno.ENOSPC if "No space left" in str(error) else errno.EIO
                reason = str(error).partition(" [")[0]
                raise OSError(code, reason, str(self.path / name)) from error
            files[name] = ((self.path / name).stat().st_size, file_hash(self.path / name))
        keys, locations = [key for key, _ in rows], [len(parts[0]) for _, parts in rows]
        record = Record(keys, list(range(first, end)), locations, files)
        catalogue.write_record(self.path, shard, record)

    def _declared_rows(self, array: str = "features") -> int:
        try:
            return int(json.loads((self.path / array / GROUP).read_bytes())["shape"][0])
        except (OSError, ValueError, KeyError, TypeError):
            return -1

    def _declare(self, rows: int) -> None:
        """Grow the arrays as other Zarr readers see them."""
        for array in self.layout.arrays:
            if self._declared_rows(array) < rows:
                write_json(self.path / array / GROUP, self.layout.metadata(array, rows))

    def _sweep(self, recorded: set[str]) -> None:
        """Delete our own files that no record covers."""
        patterns = [f"{array}/c.*" for array in self.layout.arrays] + ["*/.*.partial"]
        for pattern in patterns:
            for file in self.path.glob(pattern):
                if file.relative_to(self.path).as_posix() not in recorded:
                    file.unlink()
