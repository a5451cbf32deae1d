"""The files that a store's features came from: where they are now, and whether they changed."""

import json
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.store.folder import Folder
from pipeline.store.layout import DERIVED
from pipeline.system.console import Progress
from pipeline.system.files import file_hash, from_printable, printable, relative_path, write_bytes
from pipeline.system.threads import cores, map_ahead

SAMPLED_NAMES = 50
HASHED_TOGETHER = 64
STAMPS = f"{DERIVED}/stamps.json"
REMEMBER_FROM = 1000  # files; fewer are hashed again in a moment


class Entry(NamedTuple):
    """One name in the index."""

    key: str  # hash of the content
    origin: str  # the folder or file that the name came from
    stamp: str  # size and times: while they hold, the file need not be hashed again


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _container(name: str) -> str | None:
    """The file that holds a picture named like `train.parquet#12`, or `#12.1` with a column."""
    file, _, cell = name.rpartition("#")
    return file if file and cell.replace(".", "", 1).isdecimal() else None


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
        files = (beside / from_printable(_container(name) or name) for name in some)
        if os.path.isfile(beside) or any(map(os.path.isfile, files)):  # noqa: PTH113 (never raises)
            moved[origin] = printable(beside)
    return [moved.get(origin, origin) for origin in origins]


def changed(store: Folder, index: Mapping[str, Entry], names: Iterable[str]) -> list[str]:
    """The names whose files are at hand and hold other content than the index says."""
    differing, doubtful = [], {}
    for name in names:
        entry = index[name]
        if not entry.stamp:  # imported
            continue
        container = _container(name)
        path = from_printable(f"{entry.origin}/{container or name}")
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path would triple the time)
        except (OSError, ValueError):
            continue
        stamp = stamp_of(status)
        if stamp == entry.stamp or not stat.S_ISREG(status.st_mode):
            continue
        if stamp.partition(":")[0] != entry.stamp.partition(":")[0]:
            differing.append(name)
        elif container is None:
            doubtful[name] = path, f"{stamp}:{entry.key}"
    return sorted(differing + _differing_content(store, doubtful))


def _differing_content(store: Folder, doubtful: Mapping[str, tuple[str, str]]) -> list[str]:
    """Hash files whose times alone are new. After a copy that is all of them, so remember it."""
    if not doubtful:
        return []
    known = _remembered(store)
    names = [name for name, (_, proof) in doubtful.items() if known.get(name) != proof]

    def differs(name: str) -> bool:
        path, proof = doubtful[name]
        try:
            return not file_hash(Path(path)).startswith(proof.rpartition(":")[2])
        except OSError:
            return False

    def check(part: list[str]) -> list[bool]:
        return [differs(name) for name in part]

    parts = (names[i : i + HASHED_TOGETHER] for i in range(0, len(names), HASHED_TOGETHER))
    verdicts: list[bool] = []
    with Progress("Comparing", len(names), "images") as progress:
        for results in map_ahead(check, parts, cores(), 2 * cores()):
            verdicts += results
            progress.advance(len(results))
    outcome = dict(zip(names, verdicts, strict=True))
    if store.local and len(names) >= REMEMBER_FROM:
        known |= {name: doubtful[name][1] for name in names if not outcome[name]}
        with suppress(OSError):  # a reader needs no write access
            write_bytes(store.local / STAMPS, json.dumps(known).encode())
    return [name for name in names if outcome[name]]


def _remembered(store: Folder) -> dict[str, str]:
    try:
        return dict(json.loads(store.read(STAMPS))) if store.local else {}
    except (OSError, ValueError, TypeError):
        return {}
