"""Learning which pictures are new, by their stamps and their content."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from pipeline.encoders.images import BadImageError, traits_of
from pipeline.encoders.listing import Failure
from pipeline.encoders.sources import EmptyCellError, Reader, Source, content_key
from pipeline.extraction.naming import Seen
from pipeline.store.origins import Entry, stamp_of
from pipeline.system.console import Progress, say
from pipeline.system.threads import map_ahead

HASHED_TOGETHER, MOST_THREADS = 64, 8


def report_failures(failed: Sequence[Failure]) -> None:
    for failure in failed:
        say(f"Failed: {failure.image}: {failure.reason}")
    if failed:
        say("The other images are kept. Replace or remove these, and repeat the command.")


def identify(
    files: Mapping[str, Source], known: Mapping[str, Entry], threads: int
) -> tuple[dict[str, Seen], list[Failure]]:
    """Hash each picture, unless its file's size and times show that what is known still holds."""
    stamps = {path: _stamp(path) for path in dict.fromkeys(s.path for s in files.values())}
    seen, failed, unknown = {}, [], []
    for name, source in files.items():
        if (entry := known.get(name)) and entry.stamp == stamps[source.path]:
            seen[name] = Seen(entry.key, entry.stamp)
        else:
            unknown.append(name)

    def read(names: list[str]) -> int:
        reader = Reader()
        for name in names:
            try:
                content = reader.read(files[name])
                seen[name] = Seen(
                    content_key(content), stamps[files[name].path], traits_of(content)
                )
            except EmptyCellError:
                continue
            except BadImageError as error:
                failed.append(Failure(name, str(error)))
        return len(names)

    threads = min(threads, MOST_THREADS)
    with Progress("Scanning", len(unknown), "images") as progress:
        for count in map_ahead(read, _chunks(unknown, files), threads, 2 * threads):
            progress.advance(count)
    return {name: seen[name] for name in files if name in seen}, failed


def _stamp(path: str) -> str:
    try:
        return stamp_of(os.stat(path))  # noqa: PTH116 (a Path would triple the time)
    except OSError:
        return "unreadable"  # reading it gives the reason


def _chunks(names: list[str], files: Mapping[str, Source]) -> Iterator[list[str]]:
    """A table's rows stay together, since it can only be read from a row group's start."""
    for table, run in groupby(names, lambda n: files[n].row is not None and files[n].path):
        together = list(run)
        size = len(together) if table else HASHED_TOGETHER
        yield from (together[start : start + size] for start in range(0, len(together), size))
