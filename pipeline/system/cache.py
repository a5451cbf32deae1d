"""What frozen networks said about pictures and questions, kept so that they say it once."""

import hashlib
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.system.console import human_bytes, say

ASKED_TOGETHER = 500
WAIT_SECONDS, PAGE = 60, 16384
WORTH_SAYING = 10**8  # bytes
# Each vocabulary has its own cache of this name. Of those not in use, the latest is kept, and
# others up to so many bytes in all.
MATCHES, IDLE_BYTES = "matches", 2 * 10**9


def key_of(*texts: str) -> int:
    digest = hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def disk_bytes(rows: int, width: int) -> int:
    """The most that rows of so many values take: SQLite leaves the end of a page empty."""
    size = 2 * width + 32
    if together := PAGE // size:  # and it splits full pages, so some have fewer rows
        return rows * min(PAGE, 5 * PAGE // (4 * together))
    return rows * PAGE * -(-size // PAGE)


class Cache:
    """Rows of float16 by key, in SQLite: a kill loses no finished row, and runs may share one."""

    def __init__(self, folders: Iterable[Path], name: str) -> None:
        """The first folder that can be written is used. With none, a temporary file is."""
        self._lock, self._file = threading.Lock(), ""
        for folder in folders:
            with suppress(OSError, sqlite3.OperationalError):
                folder.mkdir(exist_ok=True)
                file = folder / f"{name}.sqlite"
                if name.startswith(MATCHES):
                    self._lease = _lease(file, WAIT_SECONDS)
                    self._lease.executescript("BEGIN; SELECT * FROM sqlite_master")  # a shared lock
                self._connection, self._file = _connect(file), str(file)
                return
        self._connection = _connect(None)

    def missing(self, keys: Sequence[int]) -> list[int]:
        """The positions of the keys that have no sound row."""
        lacking = []
        for start in range(0, len(keys), ASKED_TOGETHER):
            some = keys[start : start + ASKED_TOGETHER]
            found = self._rows(some)
            lacking += [at for at, key in enumerate(some, start) if key not in found]
        return lacking

    def make_room(self, size: int) -> None:
        """Before so many bytes are put in."""
        if not self._file:
            return
        _evict(folder := Path(self._file).parent)
        free = shutil.disk_usage(folder).free
        need = (
            f"The cache in {folder} needs about {human_bytes(size)} more, and {human_bytes(free)}"
        )
        if size > free:
            raise PipelineError(f"{need} is free. Free some space, and repeat the command.")
        if size >= WORTH_SAYING:
            say(f"{need} is free.")

    def put(self, keys: Sequence[int], values: Tensor) -> None:
        rows = [row.tobytes() for row in values.half().cpu().numpy()]
        records = [(key, zlib.crc32(row, key), row) for key, row in zip(keys, rows, strict=True)]
        try:
            with self._lock, self._connection:
                self._connection.executemany("REPLACE INTO rows VALUES (?, ?, ?)", records)
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None

    def get(self, keys: Sequence[int]) -> Tensor:
        """(keys, width) float32."""
        found: dict[int, bytes] = {}
        for start in range(0, len(keys), ASKED_TOGETHER):
            found |= self._rows(keys[start : start + ASKED_TOGETHER])
        if not all(key in found for key in keys):
            raise self._failure("a row has gone")
        values = np.frombuffer(bytearray().join(found[key] for key in keys), np.float16)
        return torch.from_numpy(values).view(len(keys), -1).float()

    def _rows(self, keys: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT * FROM rows WHERE key IN ({','.join('?' * len(keys))})"
        try:
            with self._lock:
                records = self._connection.execute(query, keys).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None
        sound = (r for r in records if isinstance(r[2], bytes) and r[1] == zlib.crc32(r[2], r[0]))
        return {key: row for key, _, row in sound}

    def _failure(self, cause: object) -> PipelineError:
        return PipelineError(
            f"Cannot use the cache {self._file or 'in the temporary folder'} ({cause}). Free some "
            "space if the disk is full, or else delete that file. Then repeat the command."
        )

    def __del__(self) -> None:
        for name in vars(self).keys() & {"_connection", "_lease"}:
            getattr(self, name).close()


def _lease(file: Path, seconds: float) -> sqlite3.Connection:
    """An empty database beside it. SQLite's locks on that show, on any system, who uses `file`."""
    return sqlite3.connect(file.with_suffix(".lock"), timeout=seconds, check_same_thread=False)


def _evict(folder: Path) -> None:
    """Delete the idle caches of other vocabularies, but for those that were opened last."""
    found, idle = [], 0
    for file in folder.glob(f"{MATCHES}-*.sqlite"):
        with suppress(OSError):
            found.append((file.stat().st_mtime, file.stat().st_size, file))
    for _, size, file in sorted(found, reverse=True):
        with suppress(OSError, sqlite3.DatabaseError), closing(_lease(file, 0)) as lease:
            # With a write, since on another user's file the lock would only seem to be taken.
            lease.executescript("BEGIN EXCLUSIVE; PRAGMA user_version = 1")
            if idle and idle + size > IDLE_BYTES:
                file.unlink()
            else:
                idle += size


def _connect(file: Path | None) -> sqlite3.Connection:
    connection = sqlite3.connect(file or "", timeout=WAIT_SECONDS, check_same_thread=False)
    try:
        connection.executescript(
            f"PRAGMA page_size = {PAGE}; PRAGMA synchronous = OFF; BEGIN IMMEDIATE;"
            "CREATE TABLE IF NOT EXISTS rows (key INTEGER PRIMARY KEY, checksum, value);"
            "PRAGMA user_version = 1; COMMIT;"  # a write, so that a read-only file shows here
        )
    except sqlite3.DatabaseError as error:
        connection.close()
        if file is None or isinstance(error, sqlite3.OperationalError):
            raise
        file.unlink()  # damaged, and all of it can be computed again
        return _connect(file)
    return connection
