"""Which picture of a store a question's `image` cell means."""

import filecmp
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from pipeline.errors import PipelineError, examples
from pipeline.questions.splits import are_other_splits, split_in, split_word

CONTENT = "content:"  # with a content key, names a picture that is inside a Parquet file
# COCO's ids are under a million, which tells its twelve digits from a date or a bar code.
COCO = re.compile(r"(?:(coco|abstract_v002)_[a-z-]+[0-9]{4}_|0{6}(?=[0-9]{6}$))([0-9]{1,19})", re.I)
COCO_FOLDER = re.compile(r"(?:train|val|test)20[0-9]{2}|(?:ms)?coco.*", re.IGNORECASE)
EXTENSION = re.compile(r"\.(?=[0-9]*[A-Za-z])[A-Za-z0-9]{2,5}$")
ADDRESS = re.compile(r"(?:https?|s3|gs|ftp)://[^/]*([^?#]*)", re.IGNORECASE)
ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|file:")
PLAIN_SPLIT_FOLDER = re.compile(r"(?:[\W_]|images?|imgs?|pictures|photos|split)*")
FEATURE_FILES = (".tsv", ".h5", ".hdf5", ".gz", ".parquet")  # origins that are not folders

Parts = tuple[str, ...]


def stem(path: str) -> str:
    return EXTENSION.sub("", path.rpartition("/")[2])


def image_number(name: str) -> int | None:
    """A COCO id, or a stem that is a number."""
    text = stem(name)
    if match := COCO.fullmatch(text):
        return int(match[2])
    return int(text) if _is_number(text) else None


class ImageMatcher:
    """`index` gives each name's content key and origin. Names of one content are not ambiguous.

    Every step looks a key up, so the time for a reference does not grow with the index.
    """

    def __init__(self, index: Mapping[str, tuple[str, ...]]) -> None:
        self._index = index
        self._by = cache(self._group)
        self._ending = cache(self._group_by_ending)
        self._origin = cache(lambda path: () if path.endswith(FEATURE_FILES) else _parts(path))
        self._known_folders = cache(lambda: {f for name in index for f in _parts(name)[:-1]})
        self._one_origin = len({entry[1] for entry in index.values()}) == 1
        self._counterparts = cache(self._find_counterparts)
        self._siblings = cache(_siblings)

    def match(
        self, reference: str, split: str | None = None, homes: Sequence[str] = ()
    ) -> str | None:
        """A folder named like the `split` decides between pictures that fit equally. Then `homes`
        do: the folder of the question's file, followed by those of the data set's other files."""
        if reference.startswith(CONTENT):
            return self._by(self._key).get(reference.removeprefix(CONTENT), [None])[0]
        if self._one_origin and reference in self._index and not reference.isdecimal():
            fits, spoken = [reference], reference.count("/") + 1
        else:
            address = ADDRESS.match(reference)
            parts = _parts(unquote(address[1]) if address else reference)
            tiers = self._tiers(reference, parts, bool(address)) if parts else ()
            fits, spoken = next(filter(None, tiers), []), len(parts)
        split = split_in(split or "")
        if split and self._differ(fits):
            fits = self._in_folder_of(split, fits) or fits
        # One that lies in no file's folder could be any file's.
        if self._differ(fits) and all(self._home(name, homes) for name in fits):
            fits = [name for name in fits if self._home(name, homes) == homes[0]] or fits
        if self._differ(fits):
            raise PipelineError(
                f"The image '{reference}' is ambiguous. It could be "
                f"{examples(sorted({'/'.join(self._path(name)) for name in fits}), 6)}. "
                "Name it by more of its path."
            )
        if not fits or (split and self._has_namesake(fits[0], spoken, split)):
            return None
        return fits[0]

    def _tiers(self, reference: str, parts: Parts, is_address: bool) -> Iterator[list[str]]:
        file = parts[-1]
        is_number = len(parts) == 1 and _is_number(file)
        same_id = self._by(_coco_id).get(("coco", int(file)), []) if is_number else []
        yield self._ending_in(parts) + same_id
        for shared in range(len(parts) - 1, 0, -1):
            named = self._lookup(self._by(_name_key), parts[-shared:])
            yield [name for name in named if self._may_be(name, reference, parts, is_address)]
        if is_address and not (len(parts) > 1 and parts[-2] in self._known_folders()):
            yield [n for n in self._ending_in((file,)) if self._may_be(n, reference, parts, True)]
        coco = _coco_id(file)
        if coco and (len(parts) == 1 or not file[0].isdigit() or COCO_FOLDER.fullmatch(parts[-2])):
            yield self._by(_coco_id).get(coco, [])
        if is_number and file == str(int(file)):  # a spreadsheet drops the zeros of 007
            yield self._by(image_number).get(int(file), [])
        # Features made elsewhere are named by an id alone.
        yield [name for name in (stem(file), str(image_number(file))) if self._is_id(name)][:1]

    def _ending_in(self, parts: Parts) -> list[str]:
        """The pictures whose whole path ends so. In one origin, the relative path itself wins."""
        fits = self._lookup(self._ending(len(parts)), parts)
        if len(fits) < 2:
            return fits
        whole = {name for name in fits if name.count("/") == len(parts) - 1}
        settled = {self._index[name][1] for name in whole}
        return [name for name in fits if name in whole or self._index[name][1] not in settled]

    def _lookup(self, groups: Mapping[object, list[str]], parts: Parts) -> list[str]:
        """With or without the extension; in the exact letter case, or else in any."""
        text = "/".join(parts)
        folded, bare = text.casefold(), _key(parts)
        fits = groups.get(folded, [])
        if bare != folded:
            ending = folded.removeprefix(bare)
            fits = [n for n in groups.get(bare, []) if n.casefold().endswith(ending)] or fits
        if len(fits) < 2:
            return fits
        return [n for n in fits if "/".join(self._path(n)[-len(parts) :]).startswith(text)] or fits

    def _may_be(self, name: str, reference: str, parts: Parts, is_address: bool) -> bool:
        """Whether a path that ends like this picture's, and begins otherwise, means it."""
        path = self._path(name)
        pairs = zip(path[-2::-1], parts[-2::-1], strict=False)
        fork = next((at for at, (a, b) in enumerate(pairs, 2) if a.casefold() != b.casefold()), 0)
        if not fork:
            return True
        ours, theirs = path[-fork], parts[-fork]
        if are_other_splits(ours, theirs):
            return False
        if is_address:
            return True
        stored = Path(self._index[name][1], name)
        beside = Path("/", *path[:-fork], *parts[-fork:])
        if fork == 2 or is_other_file(stored, Path(reference)) or is_other_file(stored, beside):
            return False
        # Two paths may differ in what lies above the project, and in nothing inside it.
        return bool(ABSOLUTE.match(reference)) or ours in Path.cwd().parts

    def _in_folder_of(self, split: str, names: list[str]) -> list[str]:
        """Only the folders in which the paths differ can tell them apart."""
        paths = {name: self._path(name)[:-1] for name in names}
        levels = zip(*paths.values(), strict=False)
        common = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        said = {n: [*filter(None, map(split_in, path[common:]))] for n, path in paths.items()}
        return [name for name in names if said[name][-1:] == [split]]

    def _home(self, name: str, homes: Sequence[str]) -> str | None:
        """The one that holds the picture most closely."""
        path = self._path(name)
        around = (home for home in homes if path[: len(parts := _parts(home))] == parts)
        return max(around, key=len, default=None)

    def _has_namesake(self, name: str, spoken: int, split: str) -> bool:
        """Whether the split's own folder, which is not in the index, has another such picture."""
        folder, _, file = name.rpartition("/")
        origin = self._index[name][1]
        others = self._counterparts(origin, folder, spoken, split)
        return any(is_other_file(Path(origin, name), other / file) for other in others)

    def _find_counterparts(self, origin: str, folder: str, spoken: int, split: str) -> list[Path]:
        """val/images for train/images, unless the reference itself speaks of train."""
        path = self._origin(origin) + _parts(folder)
        for at in reversed(range(len(path))):
            if found := split_in(path[at]):
                if found == split or at > len(path) - spoken:
                    break
                siblings = self._siblings(path[: at + 1], split)
                return [sibling.joinpath(*path[at + 1 :]) for sibling in siblings]
        return []

    def _differ(self, names: list[str]) -> bool:
        return any(self._key(name) != self._key(names[0]) for name in names[1:])

    def _is_id(self, name: str) -> bool:
        return name in self._index and not EXTENSION.search(name)

    def _key(self, name: str) -> str:
        return self._index[name][0]

    def _path(self, name: str) -> Parts:
        return self._origin(self._index[name][1]) + _parts(name)

    def _group_by_ending(self, count: int) -> dict[object, list[str]]:
        return self._group(lambda name: _key(self._path(name)[-count:]))

    def _group(self, key: Callable[[str], object]) -> dict[object, list[str]]:
        groups: dict[object, list[str]] = {}
        for name in self._index:
            groups.setdefault(key(name), []).append(name)
        return groups


def _parts(path: str) -> Parts:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple([part for part in parts if part not in ("", ".", "..")])


def _key(parts: Iterable[str]) -> str:
    return EXTENSION.sub("", "/".join(parts).casefold())


def _name_key(name: str) -> str:
    return _key(_parts(name))


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 20


def _coco_id(name: str) -> tuple[str, int] | None:
    """VQA's abstract scenes are named like COCO's photos, and numbered apart from them."""
    match = COCO.fullmatch(stem(name))
    return ((match[1] or "coco").lower(), int(match[2])) if match else None


def is_other_file(first: Path, second: Path) -> bool:
    """Whether both files are at hand, and differ."""
    try:
        return second.is_file() and not (
            first.samefile(second) or filecmp.cmp(first, second, False)
        )
    except OSError, ValueError:
        return False


def _siblings(parts: Parts, split: str) -> list[Path]:
    """The folders beside this one that differ from it only in naming the `split`."""
    folder, here = Path("/", *parts), Path.cwd()
    # A project may be called vqa_test. Outside the current folder only a plain name counts.
    is_plain = PLAIN_SPLIT_FOLDER.fullmatch(split_word(folder.name)[1])
    if here.is_relative_to(folder) or not (is_plain or folder.is_relative_to(here)):
        return []
    try:
        beside = [other for other in folder.parent.iterdir() if split_in(other.name) == split]
    except OSError:
        return []
    return [other for other in beside if are_other_splits(folder.name, other.name)]
