"""What frozen networks said about pictures and questions, kept so that they say it once."""

import hashlib
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import PipelineError

ASKED_TOGETHER = 500
WAIT_SECONDS = 60


def key_of(*texts: str) -> int:
    digest = hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class Cache:
    """Rows of float16 by key, in SQLite: a kill loses no finished row, and runs may share one."""

    def __init__(self, folders: Iterable[Path], name: str) -> None:
        """The first folder that can be written is used. With none, a temporary file is."""
        self._lock, self._file = threading.Lock(), ""
        for folder in folders:
            with suppress(OSError, sqlite3.OperationalError):
                self._connection = _connect(folder / f"{name}.sqlite")
                self._file = str(folder / f"{name}.sqlite")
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
        if hasattr(self, "_connection"):
            self._connection.close()


def _connect(file: Path | None) -> sqlite3.Connection:
    if file is not None:
        file.parent.mkdir(exist_ok=True)
    connection = sqlite3.connect(file or "", timeout=WAIT_SECONDS, check_same_thread=False)
    try:
        connection.executescript(
            "PRAGMA page_size = 16384; PRAGMA synchronous = OFF; BEGIN IMMEDIATE;"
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
