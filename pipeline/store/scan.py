"""Learning which pictures are new, by their stamps and their content."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from pipeline.pictures.bands import Traits
from pipeline.pictures.images import BadImageError, traits_of
from pipeline.pictures.listing import Failure
from pipeline.pictures.sources import EmptyCellError, Source, file_stamp, read_all
from pipeline.pictures.spec import PIXEL_RULES
from pipeline.store.origins import Entry
from pipeline.system.hashes import content_key


class Scanned(NamedTuple):
    """A picture in the folder."""

    key: str
    stamp: str
    traits: Traits = Traits()  # known only of those that had to be read


def identify(
    files: Mapping[str, Source],
    known: Mapping[str, Entry],
    rules: int = PIXEL_RULES,
    scanned: dict[Any, Any] | None = None,
) -> tuple[dict[str, Scanned], list[Failure]]:
    """Hash each picture, unless its file's size and times show that what is known still holds.

    Calls that share `scanned` read no picture twice.
    """
    scanned = {} if scanned is None else scanned
    stamp = cache(lambda path: file_stamp(path) or "unreadable")  # reading it gives the reason
    stamps = {name: stamp(source.path) for name, source in files.items()}
    unknown = {
        name: (source, stamps[name], rules)
        for name, source in files.items()
        if name not in known or known[name].stamp != stamps[name]
    }
    unread = {name: files[name] for name, state in unknown.items() if state not in scanned}
    read = read_all(unread, lambda one: (content_key(one), traits_of(one, rules)), "Scanning")
    scanned |= {unknown[name]: found for name, found in read.items()}
    seen, failed = {}, []
    for name in files:
        if name not in unknown:
            seen[name] = Scanned(known[name].key, stamps[name])
        elif not isinstance(found := scanned[unknown[name]], BadImageError):
            seen[name] = Scanned(found[0], stamps[name], found[1])
        elif not isinstance(found, EmptyCellError):
            failed.append(Failure(name, str(found)))
    return seen, failed
