"""Never replacing a file that we did not write, or one result with that of other data.

A hidden list beside the outputs has the checksum and the subject of each.
"""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline.errors import PipelineError
from pipeline.system.files import LOCK, PARTIAL, exclusive, file_hash, replacing, write_json

LIST = ".pipeline-outputs.json"


def _listed(folder: Path) -> dict[str, list[str]]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(listed := json.loads((folder / LIST).read_bytes()), dict):
            return listed
    return {}


def _entry(path: Path) -> list[str]:
    """The checksum, the subject, and that of the file before it if a crash may have left that."""
    entry = _listed(path.parent).get(ascii(path.name))
    return [*map(str, entry)] if isinstance(entry, list) and len(entry) > 1 else []


def check_output(path: Path, subject: str | None, option: str = "--output") -> None:
    """Refuse a path that holds anything but our own earlier output on this `subject`, or any."""
    if path.is_dir():
        raise PipelineError(f"{path} is a folder. Give {option} the name of a file.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    entry = _entry(path)
    if not (entry and path.is_file() and file_hash(path) in (entry[0], *entry[2:])):
        cause = "is not a file that this command wrote, or has been changed since"
    elif subject is not None and entry[1] != ascii(subject):
        cause = f"holds {entry[1][1:-1]}"
    else:
        return
    raise PipelineError(
        f"That would replace {path}, which {cause}. Choose another {option}, or remove the file."
    )


def _record(path: Path, subject: str, coming: Path) -> None:
    """`coming` is a file that is about to take the place of `path`."""
    before = [file_hash(path)] if path.is_file() else []
    entry = {ascii(path.name): [file_hash(coming), ascii(subject), *before]}
    with FileLock(path.parent / f"{LIST}.lock"):
        write_json(path.parent / LIST, _listed(path.parent) | entry)
    with suppress(OSError):
        (path.parent / f"{LIST}.lock").unlink()


@contextmanager
def writing(path: Path, subject: str) -> Iterator[Path]:
    """Yield a scratch path that then replaces `path`, which has been checked. However the process
    ends, what lies there is whole, and known as ours.

    `subject` reads like "a report on runs/default".
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(lock := path.with_name(f".{path.name}{LOCK}"), path):
        try:
            for abandoned in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*{PARTIAL}"):
                if abandoned.stem.removeprefix(f".{path.name}.").isdecimal():
                    abandoned.unlink()
            with replacing(path) as partial:
                yield partial
                _record(path, subject, partial)
        finally:
            with suppress(OSError):  # on Windows, releasing the lock removes it
                lock.unlink()
