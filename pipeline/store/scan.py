"""Learning which pictures are new, by their stamps and their content."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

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
    files: Mapping[str, Source], known: Mapping[str, Entry], rules: int = PIXEL_RULES
) -> tuple[dict[str, Scanned], list[Failure]]:
    """Hash each picture, unless its file's size and times show that what is known still holds."""
    stamp = cache(lambda path: file_stamp(path) or "unreadable")  # reading it gives the reason
    stamps = {name: stamp(source.path) for name, source in files.items()}
    unknown = {n: s for n, s in files.items() if n not in known or known[n].stamp != stamps[n]}
    read = read_all(unknown, lambda one: (content_key(one), traits_of(one, rules)), "Scanning")
    seen, failed = {}, []
    for name in files:
        if (found := read.get(name)) is None:
            seen[name] = Scanned(known[name].key, stamps[name])
        elif not isinstance(found, BadImageError):
            seen[name] = Scanned(found[0], stamps[name], found[1])
        elif not isinstance(found, EmptyCellError):
            failed.append(Failure(name, str(found)))
    return seen, failed
