"""Finding the images under a folder, and learning which are new."""

import os
from collections import deque
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.encoders.images import BadImageError, content_key, read_image
from pipeline.errors import PipelineError, examples
from pipeline.store.catalogue import Entry
from pipeline.system.console import Progress, say
from pipeline.system.threads import map_ahead

READABLE = "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm pbm pnm"
# Pictures too, so they are reported rather than passed over.
UNREADABLE = "heic heif avif jxl jp2 j2k svg psd tga exr dcm dng cr2 cr3 nef arw orf raf rw2"
SUFFIXES = {f".{suffix}" for suffix in f"{READABLE} {UNREADABLE}".split()}
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
HASHED_TOGETHER = 64


class Failure(NamedTuple):
    image: str
    reason: str


class Listing(NamedTuple):
    folder: Path
    files: dict[str, Path]  # by name, which is the path relative to the folder
    failed: list[Failure]


def report_failures(failed: Sequence[Failure]) -> None:
    for failure in failed:
        say(f"Failed: {failure.image}: {failure.reason}")
    if failed:
        say("The other images are kept. Replace or remove these, and repeat the command.")


def printable(path: str | Path) -> str:
    """A path as text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def find_images(folder: Path) -> Listing:
    if not folder.is_dir():
        raise PipelineError(f"{folder} is not a folder. Give --images the folder of your images.")
    found, failed = {}, []
    waiting = deque([(folder, "", frozenset[str]())])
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
        for entry in entries:
            name = prefix + printable(entry.name)
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
                continue
            if os.path.isdir(entry):  # noqa: PTH112 (False for a link to itself, not an error)
                if not entry.name.endswith(".zarr"):
                    waiting.append((Path(entry), f"{name}/", ancestors | {real}))
            elif _is_picture(Path(entry)):
                found[name] = Path(entry)
    if not found and not failed:
        raise PipelineError(
            f"No images under {folder}. JPEG, PNG, WebP, BMP, TIFF, GIF and PPM files are read, "
            "in folders at any depth."
        )
    return Listing(folder, dict(sorted(found.items())), failed)


def _is_picture(path: Path) -> bool:
    if path.suffix.strip().lower() in SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(8).startswith(SIGNATURES)
    except OSError:
        return False


def identify(
    files: Mapping[str, Path], origin: str, index: Mapping[str, Entry], threads: int
) -> tuple[dict[str, Entry], list[Failure]]:
    """Hash each file, unless its size and times show that the index still holds."""

    def one(name: str) -> Entry | Failure:
        try:
            status = files[name].stat()
            stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        except OSError:
            stamp = ""  # reading it gives the reason
        known = index.get(name)
        if known is not None and (known.origin, known.stamp) == (origin, stamp):
            return known
        try:
            return Entry(content_key(read_image(files[name])), origin, stamp)
        except BadImageError as error:
            return Failure(name, str(error))

    names = list(files)
    chunks = (names[i : i + HASHED_TOGETHER] for i in range(0, len(names), HASHED_TOGETHER))
    entries, failed = {}, []
    with Progress("Scanning", len(names), "images") as progress:
        for results in map_ahead(lambda c: [(n, one(n)) for n in c], chunks, threads, 2 * threads):
            for name, result in results:
                if isinstance(result, Failure):
                    failed.append(result)
                else:
                    entries[name] = result
            progress.advance(len(results))
    return entries, failed


def reconcile(
    entries: Mapping[str, Entry], index: Mapping[str, Entry], stored: Container[str]
) -> dict[str, Entry]:
    """Return the entries to write. Refuse any that would take over another image's name.

    New content under a known name is an edit if it has the same origin, or if that origin has
    moved here: it is gone, and most of the names that it shares with this one are unchanged.
    """
    shared: dict[str, list[str]] = {}
    for name, entry in entries.items():
        known = index.get(name)
        if known is not None and known.origin != entry.origin and known.key in stored:
            shared.setdefault(known.origin, []).append(name)
    result = dict(entries)
    for origin, names in shared.items():
        clashes = [name for name in names if index[name].key != entries[name].key]
        gone = not any(Path(origin, name).exists() for name in names[:100])
        gone = gone and not Path(origin).is_file()
        if clashes and not (gone and 2 * len(clashes) < len(names)):
            raise PipelineError(
                f"The store already has other images under {len(clashes):,} of these names, from "
                f"{origin}: {examples(clashes)}. Nothing was replaced. Rename them, put both sets "
                "under one parent folder and extract that, or choose another --features path."
            )
        if not gone:  # a copy: the names stay with the original, where an edit is still an edit
            for name in names:
                del result[name]
    return result
