"""Where a picture's bytes are: in a file of its own, or in a cell of a Parquet table."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pipeline.encoders.images import BadImageError
from pipeline.system.files import from_printable

MAX_FILE_BYTES = 1 << 30
# The name of a picture in a table: its row from 0, and its column unless that is the first.
CELL = re.compile(r"(.*\.(?:parquet|pq))#([0-9]+)(?:\.([0-9]+))?", re.IGNORECASE | re.DOTALL)


class Source(NamedTuple):
    path: str
    row: int | None = None
    column: int = 0  # among the table's columns of pictures


class EmptyCellError(BadImageError):
    """A table's row has no picture in this column."""


def content_key(content: bytes) -> str:
    """What a store keys its rows by."""
    return hashlib.sha256(content).hexdigest()[:32]


def source_of(origin: str | Path, name: str) -> Source:
    """Where a store's name points to."""
    cell = CELL.fullmatch(name)
    path = str(Path(origin, cell[1] if cell else name))
    path = path if "\\x" not in path or os.path.lexists(path) else from_printable(path)
    return Source(path, int(cell[2]), int(cell[3] or 0)) if cell else Source(path)


def read_picture(origin: str | Path, name: str) -> bytes:
    """The bytes behind one of a store's names. For many of a table's, use one `Reader`."""
    return Reader().read(source_of(origin, name))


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
        self._cells: Iterator[bytes | None] = iter(())
        self._rows = range(0)  # those that `_cells` has still to give

    def read(self, source: Source) -> bytes:
        if source.row is None:
            return read_image(Path(source.path))
        from pipeline.encoders.embedded import UNREADABLE, row_group

        try:
            column = (source.path, Path(source.path).stat().st_ctime_ns, source.column)
            if column != self._column or source.row not in self._rows:
                self._rows, self._cells = row_group(source.path, source.column, source.row)
                self._column = column
            for _ in range(source.row + 1 - self._rows.start):
                content = next(self._cells)
            self._rows = range(source.row + 1, self._rows.stop)
        except (*UNREADABLE, StopIteration) as error:
            self._column = None
            raise BadImageError(f"its table cannot be read ({error})") from error
        if content is None:
            raise EmptyCellError("the row holds no picture")
        return content
