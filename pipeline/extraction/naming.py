"""What a store calls a folder's pictures. A name joined to its origin is always the true path."""

import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path, PurePath

from pipeline.errors import OtherStoreError, examples
from pipeline.pictures.sources import CELL, source_of
from pipeline.store.origins import Entry
from pipeline.store.scan import Scanned


def names_in(folder: PurePath, index: Mapping[str, Entry]) -> dict[str, str]:
    """The store's names for a folder's pictures, by their paths from that folder."""
    prefixes = {str(origin): _prefix(folder, origin) for origin in (folder, *folder.parents)}
    return {
        name.removeprefix(prefix): name
        for name, entry in index.items()
        if (prefix := prefixes.get(entry.origin)) is not None and name.startswith(prefix)
    }


def place(
    seen: Mapping[str, Scanned],
    folder: PurePath,
    named: Mapping[str, str],
    index: Mapping[str, Entry],
    stored: Container[str],
) -> tuple[dict[str, Entry], str]:
    """The entries to write, and what the new names begin with. Pictures keep the names they have.

    Where new names belong to another folder's pictures, they start higher up, far enough to tell
    the folders apart: beside the `0.png` of train/images comes `val/images/0.png`.
    """
    kept = {
        named[path]: Entry(one.key, index[named[path]].origin, one.stamp)
        for path, one in seen.items()
        if path in named
    }
    new = {path: one for path, one in seen.items() if path not in named}
    origins, used = [folder, *folder.parents], {index[name].origin for name in named.values()}
    highest = max((at for at, origin in enumerate(origins) if str(origin) in used), default=0)
    rivals, clashes = set[str](), dict[str, list[str]]()
    for origin in origins[highest:]:
        prefix, text = _prefix(folder, origin), str(origin)
        if any(f"{PurePath(rival).as_posix()}/".endswith(f"/{prefix}") for rival in rivals):
            continue
        entries = {prefix + path: Entry(one.key, text, one.stamp) for path, one in new.items()}
        if not (clashes := _clashes(entries, index, stored)):
            return kept | reconcile(entries, index, stored), prefix
        rivals |= {str(PurePath(other, prefix)) for other in clashes}
    raise _refusal(*next(iter(clashes.items()), (str(folder), list(new))))


def reconcile(
    entries: Mapping[str, Entry], index: Mapping[str, Entry], stored: Container[str]
) -> dict[str, Entry]:
    """Return the entries to write. Refuse any that would take over another image's name.

    New content under a known name is an edit if it has the same origin, or if that origin has
    moved here: it is gone, and most of the names that it shares with this one are unchanged.
    """
    result = dict(entries)
    for origin, (names, changed) in _shared(entries, index, stored).items():
        gone = _is_gone(origin, names)
        if changed and not (gone and 2 * len(changed) < len(names)):
            raise _refusal(origin, changed)
        if not gone:  # a copy: the names stay with the original, where an edit is still an edit
            for name in names:
                del result[name]
    return result


def vanished(entries: Mapping[str, Entry], index: Mapping[str, Entry]) -> list[str]:
    """The names of pictures that were moved or renamed to one of `entries`, or cut from a table.

    A file that is merely missing keeps its name, since a store works without its pictures.
    """
    fresh = {name: entry for name, entry in entries.items() if name not in index}
    keys = {entry.key for entry in fresh.values()}
    tables = {(e.origin, name.rpartition("#")[0]): e.stamp for name, e in entries.items()}
    paths = ((f"{entry.origin}/{name}", entry) for name, entry in fresh.items())
    endings = {end: entry for path, entry in paths for end in _endings(path) if end in index}
    names = []
    for name, old in index.items():
        if name in entries:
            continue
        table = old.origin, name.rpartition("#")[0]
        if CELL.fullmatch(name) and tables.get(table, old.stamp) != old.stamp:
            names.append(name)
        elif (name in endings or old.key in keys) and not _exists(old.origin, name):
            # Where its whole folder is away, the path and the content must both agree.
            same = name in endings and endings[name].key == old.key
            deeper = name in endings and endings[name].origin == old.origin
            if same or deeper or (old.key in keys and _exists(old.origin, "")):
                names.append(name)
    return names


def _prefix(folder: PurePath, origin: PurePath) -> str:
    return "".join(f"{part}/" for part in folder.relative_to(origin).parts)


def _endings(path: str) -> Iterable[str]:
    while "/" in path:
        yield (path := path.partition("/")[2])


def _exists(origin: str, name: str) -> bool:
    return os.path.lexists(source_of(origin, name).path)


def _shared(
    entries: Mapping[str, Entry], index: Mapping[str, Entry], stored: Container[str]
) -> dict[str, tuple[list[str], list[str]]]:
    """For each other origin, the names that it has too, and those of them with other content."""
    shared: dict[str, tuple[list[str], list[str]]] = {}
    for name, entry in entries.items():
        known = index.get(name)
        if known is not None and known.origin != entry.origin and known.key in stored:
            names, changed = shared.setdefault(known.origin, ([], []))
            names.append(name)
            if known.key != entry.key:
                changed.append(name)
    return shared


def _clashes(
    entries: Mapping[str, Entry], index: Mapping[str, Entry], stored: Container[str]
) -> dict[str, list[str]]:
    """By origin, the names that are taken by a folder that is no version of this one."""
    return {
        origin: names
        for origin, (names, changed) in _shared(entries, index, stored).items()
        if 2 * len(changed) >= len(names)
        or (2 * len(names) < len(entries) and not _is_gone(origin, names))
    }


def _is_gone(origin: str, names: list[str]) -> bool:
    return not Path(origin).is_file() and not any(_exists(origin, name) for name in names[:100])


def _refusal(origin: str, names: list[str]) -> OtherStoreError:
    return OtherStoreError(
        f"The store already has other images under {len(names):,} of these names, from "
        f"{origin}: {examples(names)}. Nothing was replaced. Rename them, put both sets "
        "under one parent folder and extract that, or choose another --features path."
    )
