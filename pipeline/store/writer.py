"""Adding to a store. One process coordinates at a time, and a crash loses no finished shard."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from msgspec import structs

from pipeline.encoders.spec import Identity, describe
from pipeline.errors import OtherStoreError, PipelineError, differences, examples
from pipeline.store import catalogue
from pipeline.store.catalogue import Entry, Record
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder
from pipeline.store.layout import (
    DERIVED,
    GROUP,
    INDEX,
    RECORDS,
    TEXT,
    WEIGHTS,
    Layout,
    examine_layout,
    holds_features,
    is_store,
    write_layout,
)
from pipeline.store.metadata import declare_rows, declared_rows
from pipeline.store.shards import Row, rows_of, write_shard
from pipeline.system.console import say
from pipeline.system.files import PARTIAL

WRITERS = 4  # shards under way at once; only a GPU fills them faster than one thread writes them
# A power cut or a stray program harms the newest files. The others are left to `verify`.
HASHED_BYTES = 128 << 20


def _layout_to_use(folder: Folder, wanted: Layout) -> Layout:
    """The layout to write with: the store's own, unless it has no features yet."""
    if not is_store(folder):
        catalogue.write_index(folder, {})
        write_layout(folder, wanted)
    existing, unsound = examine_layout(folder)
    has, asked = describe(existing.identity), describe(wanted.identity)
    if has.get("backbone") != asked.get("backbone"):  # which explains the other differences
        has, asked = ({"backbone": one.get("backbone")} for one in (has, asked))
    changed = differences(has, asked)
    if existing != wanted and not holds_features(folder):
        if changed:
            _clear(folder, existing)
        write_layout(folder, wanted)
        return wanted
    if changed:
        # Format 1 has no checksum that would tell.
        edited = f" If these were its settings, restore its {GROUP} from a backup."
        raise OtherStoreError(
            f"The store {folder} was made with other settings:{changed}\n"
            "Repeat its settings to add to it (`extract --like RUN` takes them from a run that "
            "was trained on it), or choose another --features path."
            + (edited if existing.format == 1 else "")
        )
    if unsound:
        say(f"Restoring {folder}/{unsound[0]}.")
        write_layout(folder, existing)
    return existing


def _clear(folder: Folder, layout: Layout) -> None:
    """Delete what a failed first attempt left."""
    catalogue.write_index(folder, {})
    for name in (WEIGHTS, TEXT):
        folder.delete(name)
    for array in layout.arrays:
        for name in folder.listing(array):
            if name.startswith((f"{array}/c.", f"{array}/{GROUP}")):
                folder.delete(name)


@contextmanager
def writing(folder: Folder, layout: Layout) -> Iterator[StoreWriter]:
    """Lock the store, creating it if need be, and drop whatever is damaged or unfinished."""
    harmless = (INDEX, DERIVED, "lost+found")
    present = [name for name in folder.listing() if name[0] != "." and name not in harmless]
    if present and not is_store(folder):
        raise PipelineError(
            f"{folder} is not a feature store, and already holds {examples(present)}. "
            "Choose a new or empty folder with --features."
        )
    with folder.locked(), ThreadPoolExecutor(WRITERS) as pool:
        existing = _layout_to_use(folder, layout)
        writer = StoreWriter(folder, existing, pool)
        try:
            yield writer
        except KeyboardInterrupt, PipelineError:
            with suppress(OSError):  # keep what is already computed, if the disk allows
                writer.flush()
            raise
        writer.flush()


class StoreWriter:
    """Gathers rows into shards, and writes each on a thread while the next one fills."""

    def __init__(self, folder: Folder, layout: Layout, pool: ThreadPoolExecutor) -> None:
        self.folder, self.layout, self._pool = folder, layout, pool
        records, damaged = catalogue.read_records(folder, layout, HASHED_BYTES)
        #: The content that has features, or is about to.
        self.keys = {key for record in records.values() for key in record.keys}
        index = catalogue.read_index(folder)
        if index is None:
            say(f"Rebuilding {folder}/{INDEX}. Extract any other folders of this store again too.")
            catalogue.write_index(folder, {})
        self.index = index or {}
        # A number is never used twice, so that a reader with older records cannot be misled.
        self._declared = {array: declared_rows(folder, layout, array) for array in layout.arrays}
        assigned = -(-max(self._declared.values()) // layout.shard_rows)
        self._next = max(assigned, max((*records, *damaged), default=-1) + 1)
        self._declare(max((record.rows[-1] + 1 for record in records.values()), default=0))
        for shard, problem in damaged.items():
            say(f"Shard {shard} is damaged ({problem}); its images will be computed again.")
            folder.delete(catalogue.record_name(shard))
        self._sweep({name for record in records.values() for name in record.files})
        self._rows: list[Row] = []
        self._writing: deque[Future[None]] = deque()

    def amend(self, identity: Identity) -> None:
        """Record what was left open when the store was made. No stored value may depend on it."""
        self.layout = structs.replace(self.layout, identity=identity)
        write_layout(self.folder, self.layout)

    def name(self, entries: dict[str, Entry]) -> None:
        """Add names to the index. A name counts once its content has a row."""
        if any(self.index.get(name) != entry for name, entry in entries.items()):
            self.index |= entries
            catalogue.write_index(self.folder, self.index)

    def forget(self, names: Sequence[str]) -> None:
        if names:
            for name in names:
                del self.index[name]
            catalogue.write_index(self.folder, self.index)

    def assign(self, rows: int) -> int:
        """Take the next shard's number, for `write_shard` here or in another process."""
        shard, self._next = self._next, self._next + 1
        self._declare(shard * self.layout.shard_rows + rows)
        return shard

    def record(self, shard: int, record: Record) -> None:
        catalogue.write_record(self.folder, shard, record)

    def add(self, keys: Sequence[str], coded: Coded) -> None:
        self.keys.update(keys)
        for row in rows_of(keys, coded):
            self._rows.append(row)
            if len(self._rows) == self.layout.shard_rows:
                self._submit()

    def flush(self) -> None:
        if self._rows:
            self._submit()
        self._wait(0)

    def _wait(self, most: int) -> None:
        """Until at most so many shards are under way. A failed one raises at every call."""
        while self._writing and (len(self._writing) > most or self._writing[0].done()):
            self._writing[0].result()
            self._writing.popleft()

    def _submit(self) -> None:
        self._wait(WRITERS - 1)
        rows, self._rows = self._rows, []
        self._writing.append(self._pool.submit(self._write, self.assign(len(rows)), rows))

    def _write(self, shard: int, rows: list[Row]) -> None:
        self.record(shard, write_shard(self.folder, self.layout, shard, rows))

    def _declare(self, rows: int) -> None:
        """Grow the arrays as other Zarr readers see them."""
        for array, declared in self._declared.items():
            if declared < rows:
                declare_rows(self.folder, self.layout, array, rows)
                self._declared[array] = rows

    def _sweep(self, recorded: set[str]) -> None:
        """Delete our own files that no record covers."""
        for subfolder in (*self.layout.arrays, RECORDS):
            for name in self.folder.listing(subfolder).keys() - recorded:
                if name.startswith(f"{subfolder}/c.") or name.endswith(PARTIAL):
                    self.folder.delete(name)
