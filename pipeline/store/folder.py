"""Where a store's files live: a local folder here, or object storage in s3.py."""

import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from pipeline.errors import PipelineError
from pipeline.system.files import file_hash, locked, write_bytes


class Listed(NamedTuple):
    size: int
    modified: float


class Folder(Protocol):
    """Names are relative, with forward slashes. `str` gives the address as the user wrote it.

    A folder can be pickled, and used on both sides of a fork.
    """

    #: An address that other processes can open too.
    absolute: str
    #: Where it is on this machine; None on object storage.
    local: Path | None

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError for a missing file."""

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """As `read`. Past the file's end there are fewer bytes, or none."""

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all, and durable."""

    def delete(self, name: str) -> None: ...

    def listing(self, subfolder: str = "") -> dict[str, Listed]:
        """Everything directly inside; nothing, if it does not exist."""

    def digest(self, name: str) -> str:
        """SHA-256."""

    def free_bytes(self) -> int | None: ...

    def locked(self) -> AbstractContextManager[None]: ...


def open_folder(address: str | os.PathLike[str]) -> Folder:
    if str(address).startswith("s3://"):
        from pipeline.store.s3 import S3Folder

        return S3Folder(str(address))
    if "://" in str(address):
        raise PipelineError(f"Cannot open {address}. A store is a folder, or s3://BUCKET/PATH.")
    return LocalFolder(Path(address))


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self._shown, self._path = str(path), Path(os.path.realpath(path))
        self.absolute = str(self._path)
        self.local: Path | None = self._path
        if self._path.is_file():
            raise PipelineError(
                f"{path} is a file, and a feature store is a folder. To use features made "
                "elsewhere, run `pipeline import` on them."
            )

    def __str__(self) -> str:
        return self._shown

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def read_range(self, name: str, start: int, length: int) -> bytes:
        # Once for each image of each batch, where making a Path would cost as much as the read.
        with open(f"{self.absolute}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(start)
            return file.read(length)

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self._path / name, content)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def listing(self, subfolder: str = "") -> dict[str, Listed]:
        found, prefix = {}, subfolder and f"{subfolder}/"
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(self._path / subfolder)):
                with suppress(FileNotFoundError):  # a writer's scratch file, renamed since
                    status = entry.stat()
                    found[prefix + entry.name] = Listed(status.st_size, status.st_mtime)
        return found

    def digest(self, name: str) -> str:
        return file_hash(self._path / name)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self._path).free

    def locked(self) -> AbstractContextManager[None]:
        return locked(Path(self._shown))
