"""Where a picture's bytes are: in a file of its own, or in a cell of a Parquet table."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from pipeline.pictures.formats import MAX_FILE_BYTES, BadImageError
from pipeline.system.console import Progress
from pipeline.system.files import from_printable
from pipeline.system.threads import cores, map_ahead

READ_TOGETHER, MOST_THREADS = 64, 8
# The name of a picture in a table: its row from 0, and its column unless that is the first.
CELL = re.compile(r"(.*\.(?:parquet|pq))#([0-9]+)(?:\.([0-9]+))?", re.IGNORECASE | re.DOTALL)


class Source(NamedTuple):
    path: str
    row: int | None = None
    column: int = 0  # among the table's columns of pictures


class EmptyCellError(BadImageError):
    """A table's row has no picture in this column."""


def file_stamp(path: str | Path) -> str | None:
    """Size and times: while they hold, a file need not be read again. None if there is no file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would triple the time)
    except OSError, ValueError:
        return None
    regular = stat.S_ISREG(status.st_mode)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if regular else None


def source_of(origin: str | Path, name: str) -> Source:
    """Where a store's name points to."""
    cell = CELL.fullmatch(name)
    path = os.path.join(origin, cell[1] if cell else name)  # noqa: PTH118 (as in `file_stamp`)
    path = path if "\\x" not in path or os.path.lexists(path) else from_printable(path)
    return Source(path, int(cell[2]), int(cell[3] or 0)) if cell else Source(path)


def read_image(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImageError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise BadImageError(f"larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        reason = "a broken link" if path.is_symlink() and not path.exists() else error.strerror
        raise BadImageError(f"cannot be read ({reason})") from error


class Reader:
    """Keeps its place in a table, so that rows taken in order cost one pass. For one thread."""

    def __init__(self) -> None:
        self._column: tuple[str, int, int] | None = None
        self._cells: Iterator[list[bytes]] = iter(())
        self._rows = range(0)  # those that `_cells` has still to give

    def read(self, source: Source) -> bytes:
        if source.row is None:
            return read_image(Path(source.path))
        from pipeline.pictures.embedded import UNREADABLE, row_group

        try:
            column = (source.path, Path(source.path).stat().st_ctime_ns, source.column)
            if column != self._column or source.row not in self._rows:
                self._rows, self._cells = row_group(source.path, source.column, source.row)
                self._column = column
            for _ in range(source.row + 1 - self._rows.start):
                pictures = next(self._cells)
            self._rows = range(source.row + 1, self._rows.stop)
        except (*UNREADABLE, StopIteration) as error:
            self._column = None
            raise BadImageError(f"its table cannot be read ({error})") from error
        if not pictures:
            raise EmptyCellError("the row holds no picture")
        if len(pictures) > 1:
            raise BadImageError(f"the row holds {len(pictures)} pictures, and a question has one")
        return pictures[0]


def read_all[Result](
    sources: Mapping[str, Source], use: Callable[[bytes], Result], title: str
) -> dict[str, Result | BadImageError]:
    """By name, what `use` makes of each picture's bytes, or why there are none. On threads."""

    def read(names: list[str]) -> dict[str, Result | BadImageError]:
        reader, found = Reader(), dict[str, Result | BadImageError]()
        for name in names:
            try:
                found[name] = use(reader.read(sources[name]))
            except BadImageError as error:
                found[name] = type(error)(str(error))  # its traceback would hold the bytes
        return found

    results, threads = dict[str, Result | BadImageError](), min(cores(), MOST_THREADS)
    with Progress(title, len(sources), "images") as progress:
        for some in map_ahead(read, _parts(sources), threads, 2 * threads):
            results |= some
            progress.advance(len(some))
    return results


def _parts(sources: Mapping[str, Source]) -> Iterator[list[str]]:
    """A table's rows stay together and in order: it is read from the start of a row group."""
    names = sorted(sources, key=lambda n: (sources[n].path, sources[n].column, sources[n].row or 0))
    for table, run in groupby(names, lambda n: sources[n].row is not None and sources[n].path):
        together = list(run)
        size = len(together) if table else READ_TOGETHER
        yield from (together[start : start + size] for start in range(0, len(together), size))
