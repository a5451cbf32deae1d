"""Where a store's files live: a local folder here, or object storage in s3.py."""

import os
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import PipelineError
from pipeline.system.files import file_hash, locked, write_bytes


class Folder(Protocol):
    """Names are relative, with forward slashes. `str` gives the address as the user wrote it."""

    #: An address that other processes can open too.
    absolute: str

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError for a missing file."""

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all, and durable."""

    def delete(self, name: str) -> None: ...

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The size of everything directly inside; nothing, if it does not exist."""

    def digest(self, name: str) -> str:
        """SHA-256."""

    def free_bytes(self) -> int | None: ...

    def locked(self) -> AbstractContextManager[None]: ...

    def kvstore(self, subfolder: str) -> dict[str, Any]:
        """The same place, as tensorstore names it."""


def open_folder(address: str | os.PathLike[str]) -> Folder:
    if str(address).startswith("s3://"):
        from pipeline.store.s3 import S3Folder

        return S3Folder(str(address))
    if "://" in str(address):
        raise PipelineError(f"Cannot open {address}. A store is a folder, or s3://BUCKET/PATH.")
    return LocalFolder(Path(address))


class LocalFolder:
    def __init__(self, path: Path) -> None:
        if path.is_file():
            raise PipelineError(
                f"{path} is a file, and a feature store is a folder. To use features made "
                "elsewhere, run `pipeline import` on them."
            )
        self._shown, self._path = str(path), path.absolute()
        self.absolute = str(self._path)

    def __str__(self) -> str:
        return self._shown

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self._path / name, content)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        sizes = {}
        for path in (self._path / subfolder).glob("*"):
            try:
                sizes[path.relative_to(self._path).as_posix()] = path.stat().st_size
            except FileNotFoundError:
                continue  # a writer's scratch file, renamed since it was listed
        return sizes

    def digest(self, name: str) -> str:
        return file_hash(self._path / name)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self._path).free

    def locked(self) -> AbstractContextManager[None]:
        return locked(Path(self._shown))

    def kvstore(self, subfolder: str) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self._path / subfolder}/"}
