"""Writes that survive a crash, and the lock that keeps a second writer out."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.errors import PipelineError

LOCK = ".lock"
PARTIAL = ".partial"
WINDOWS = os.name == "nt"


def sync(path: Path) -> None:
    """Put a file's content on disk. Windows flushes only what is open for writing."""
    with suppress(PermissionError):  # a link to a read-only file has nothing left to write
        _flush(path, os.O_RDWR)


def _sync_folder(path: Path) -> None:
    """Windows cannot open a folder, and some network shares cannot flush one."""
    try:
        _flush(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path`, whole and on disk, if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.unlink(missing_ok=True)  # a dead process of our number may have left a hard link
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, without using more disk where the system allows."""
    source = source.resolve(strict=True)  # else a link to a symbolic link may be made
    with replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def printable(path: str | Path) -> str:
    """A path as text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def from_printable(text: str) -> str:
    """The path that `printable` was given."""
    if WINDOWS or "\\x" not in text:
        return text
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), text)


def relative_path(path: str | Path, start: str | Path) -> str:
    """From `start` to `path`, with forward slashes; `path` itself if it is on another drive."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return Path(path).absolute().as_posix()


def second_writer(folder: object) -> PipelineError:
    return PipelineError(
        f"Another command is writing {folder} and holds its lock. "
        "Wait for it to finish, or choose another path."
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The lock dies with the process, so none is ever stale."""
    if folder.exists() and not folder.is_dir():
        raise PipelineError(f"{folder} is a file, and a folder is needed. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / LOCK, folder):
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield


@contextmanager
def exclusive(file: Path, guarded: Path) -> Iterator[None]:
    try:
        held = FileLock(file, blocking=False).acquire()
    except Timeout:
        raise second_writer(guarded) from None
    with held:
        yield
