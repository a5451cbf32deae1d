"""Finding the pictures under a folder, those inside Parquet tables too."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import PipelineError, examples
from pipeline.pictures import formats
from pipeline.pictures.sources import Source
from pipeline.system.console import counted
from pipeline.system.files import printable

TABLES = (".parquet", ".pq")


class Failure(NamedTuple):
    image: str
    reason: str


class Listing(NamedTuple):
    folder: Path
    files: dict[str, Source]  # by name, the path from the folder; a table's rows are in order
    failed: list[Failure]
    passed_over: Sequence[str] = ()  # the files that are no pictures
    scanned: dict[Any, Any] | None = None  # what `identify` has read of them already

    def note(self) -> str:
        """A sentence on the files that were passed over; empty if there are none."""
        names, count = self.passed_over, counted(len(self.passed_over), "file")
        return f"Passed over {count} with no picture: {examples(names, 3)}." if names else ""


def find_images(path: Path) -> Listing:
    """Every picture at any depth under a folder, or in one Parquet file."""
    failed = list[Failure]()
    if path.is_dir():
        folder, paths = path, sorted(_walk(path, failed))
    elif path.is_file() and path.suffix.lower() in TABLES:
        folder, paths = path.parent, [(printable(path.name), str(path.absolute()))]
    else:
        raise PipelineError(
            f"{printable(path)} is not a folder. Give --images the folder of your images, or a "
            "Parquet file that holds them."
        )
    found, passed_over = dict[str, Source](), []
    for name, file in paths:
        lower, before = name.rstrip().lower(), len(found) + len(failed)
        if name.lower().endswith(TABLES):
            found.update(_cells(name, file, failed))
        elif lower.endswith(formats.PICTURE_SUFFIXES) or _begins_as_picture(Path(file)):
            found[name] = Source(file)
        elif lower.endswith(formats.VOLUME_SUFFIXES):
            failed.append(Failure(name, formats.VOLUME))
        if len(found) + len(failed) == before:
            passed_over.append(name)
    listing = Listing(folder, found, failed, passed_over)
    if not found and not failed:
        raise PipelineError(
            f"No images under {printable(path)}. {formats.FORMAT_NAMES} files are read, in folders "
            f"at any depth, and inside Parquet files. {listing.note()}".rstrip()
        )
    return listing


def _walk(folder: Path, failed: list[Failure]) -> Iterator[tuple[str, str]]:
    """Each file's name and absolute path."""
    waiting = deque([(str(folder.absolute()), "", frozenset[str]())])
    while waiting:
        path, prefix, ancestors = waiting.popleft()
        real = os.path.realpath(path)
        # A link to a folder that we came through, or to one above it, is a loop.
        if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
            continue
        try:
            entries = list(os.scandir(path))
        except OSError as error:
            failed.append(Failure(prefix or ".", f"cannot list the folder ({error.strerror})"))
            continue
        if prefix and {"zarr.json", "index.parquet"} <= {entry.name for entry in entries}:
            continue  # a feature store
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            name = prefix + printable(entry.name)
            # `is_dir` needs no system call, but raises for a link to itself.
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
                yield name, entry.path
            elif not name.endswith(".zarr"):
                waiting.append((entry.path, f"{name}/", ancestors | {real}))


def _cells(name: str, path: str, failed: list[Failure]) -> Iterator[tuple[str, Source]]:
    from pipeline.pictures import embedded

    try:
        if not Path(path).is_file():
            raise OSError("not a regular file")
        rows, columns = embedded.table_shape(path)
    except embedded.UNREADABLE as error:
        failed.append(Failure(name, f"cannot be read as Parquet ({error})"))
        return
    for column in range(columns):
        for row in range(rows):
            yield f"{name}#{row}" + (f".{column}" if column else ""), Source(path, row, column)


def _begins_as_picture(path: Path) -> bool:
    try:
        if not path.is_file() or path.name.upper() == "DICOMDIR":  # a disc's table of contents
            return False
        with path.open("rb") as file:
            return formats.looks_like_picture(file.read(formats.SIGNATURE_BYTES))
    except OSError:
        return False
