"""The files that a store's features came from: where they are now, and whether they changed."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.pictures.sources import file_stamp, read_all, source_of
from pipeline.store.folder import Folder
from pipeline.store.layout import DERIVED
from pipeline.system.files import from_printable, printable, relative_path, write_bytes
from pipeline.system.hashes import content_key

SAMPLED_NAMES = 50
STAMPS = f"{DERIVED}/stamps.json"
REMEMBER_FROM = 1000  # files; fewer are hashed again in a moment


class Entry(NamedTuple):
    """One name in the index."""

    key: str  # hash of the content
    origin: str  # the folder or file that the name came from
    stamp: str  # size and times: while they hold, the file need not be hashed again


def relocated(names: Sequence[str], origins: Sequence[str], was: str, now: Path) -> list[str]:
    """The origins of a store that was written at `was`. Those that came along have moved."""
    samples: dict[str, list[str]] = {}
    for name, origin in zip(names, origins, strict=True):
        samples.setdefault(origin, []).append(name)
    samples.pop("", None)
    moved = {}
    for origin, held in samples.items():
        beside = Path(os.path.realpath(now / from_printable(relative_path(origin, was))))
        some = held[:: 1 + len(held) // SAMPLED_NAMES]
        files = (source_of(beside, name).path for name in some)
        if file_stamp(beside) or any(map(file_stamp, files)):
            moved[origin] = printable(beside)
    return [moved.get(origin, origin) for origin in origins]


def changed(store: Folder, index: Mapping[str, Entry], names: Iterable[str]) -> list[str]:
    """The names whose files are at hand and hold other content than the index says.

    Only files with a new stamp are read. After a copy that is all of them, so it is remembered.
    """
    sources = {name: source_of(index[name].origin, name) for name in names if index[name].stamp}
    stamp_now = cache(file_stamp)
    proofs = {
        name: f"{stamp}:{index[name].key}"
        for name, source in sources.items()
        if (stamp := stamp_now(source.path)) not in (None, index[name].stamp)
    }
    known = _remembered(store) if proofs else {}
    doubtful = {name: sources[name] for name in proofs if known.get(name) != proofs[name]}
    keys = read_all(doubtful, content_key, "Comparing")
    same = {name: proofs[name] for name, key in keys.items() if key == index[name].key}
    if store.local and len(doubtful) >= REMEMBER_FROM:
        with suppress(OSError):  # a reader needs no write access
            write_bytes(store.local / STAMPS, json.dumps(known | same).encode())
    return sorted(keys.keys() - same.keys())


def _remembered(store: Folder) -> dict[str, str]:
    try:
        return dict(json.loads(store.read(STAMPS))) if store.local else {}
    except OSError, ValueError, TypeError:
        return {}
