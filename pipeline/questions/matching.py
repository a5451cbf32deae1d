"""Which image of a store a question's `image` cell means."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from pipeline.errors import PipelineError, examples

COCO = re.compile(r"(?:coco|abstract_v002)_[a-z-]+[0-9]{4}_([0-9]+)|([0-9]{12})", re.IGNORECASE)
EXTENSION = re.compile(r"\.(?=[0-9]*[A-Za-z])[A-Za-z0-9]{2,5}$")


def stem(path: str) -> str:
    return EXTENSION.sub("", path.rpartition("/")[2])


def coco_id(name: str) -> int | None:
    match = COCO.fullmatch(stem(name))
    return int(match[1] or match[2]) if match else None


def image_number(name: str) -> int | None:
    """A COCO id, or a stem that is a number."""
    return int(stem(name)) if re.fullmatch("[0-9]{1,19}", stem(name)) else coco_id(name)


def _clean(path: str) -> str:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


class ImageMatcher:
    """Tries the relative path; then the end of the path, file name or stem; then the COCO id.

    `index` gives each name's content key and origin. Names with one content are not ambiguous.
    """

    def __init__(self, index: Mapping[str, tuple[str, ...]]) -> None:
        self._index = index
        self._by = cache(self._group)

    def match(self, reference: str) -> str | None:
        if reference in self._index and not reference.isdecimal():
            return reference
        for candidates in self._tiers(_clean(reference)):
            if len({self._index[name][0] for name in candidates}) > 1:
                raise PipelineError(
                    f"The image '{reference}' is ambiguous. It could be "
                    f"{examples(sorted(set(candidates)), 10)}. Name it by its relative path."
                )
            if candidates:
                return candidates[0]
        return None

    def _tiers(self, reference: str) -> Iterable[list[str]]:
        digits = reference.isascii() and reference.isdecimal() and len(reference) < 20
        same_id = self._by(coco_id).get(int(reference), []) if digits else []
        file = reference.rpartition("/")[2].casefold()
        stems = self._by(_folded_stem)
        alike = [name for key in dict.fromkeys([file, stem(file)]) for name in stems.get(key, [])]
        if "/" in reference and len(alike) > 8:  # such as scene_1/rgb.png, scene_2/rgb.png, ...
            tail, tails = _folded_tail(reference), self._by(_folded_tail)
            whole = "/".join(reference.casefold().split("/")[-2:])
            alike = [
                name
                for key in {tail, whole, tail.rpartition("/")[2]}
                for name in tails.get(key, [])
            ]
        for fold in (str, str.casefold):
            wanted = fold(reference)
            yield [name for name in alike if fold(_clean(name)) == wanted and not digits]
            yield [name for name in alike if self._ends_alike(name, wanted, fold)] + same_id
        number = int(reference) if digits else coco_id(reference)
        if number is not None:
            # A spreadsheet drops the zeros of 007; features made elsewhere are named by id alone.
            yield self._by(image_number).get(number, [])

    def _ends_alike(self, name: str, wanted: str, fold: Callable[[str], str]) -> bool:
        """Whether the paths agree wherever both speak: dogs/1.jpg is never cats/1.jpg."""
        full = "/" + fold(_clean(f"{self._index[name][1]}/{name}"))
        # From another machine, a path shares only the images' folder and what is under it.
        inside = "/" + "/".join(full.split("/")[-max(2, name.count("/") + 1) :])
        return any(
            path.endswith(f"/{wanted}") or f"/{wanted}".endswith(end)
            for path, end in ((full, inside), (EXTENSION.sub("", full), EXTENSION.sub("", inside)))
        )

    def _group(self, key: Callable[[str], object]) -> dict[object, list[str]]:
        groups: dict[object, list[str]] = {}
        for name in self._index:
            groups.setdefault(key(name), []).append(name)
        return groups


def _folded_stem(name: str) -> str:
    return stem(unicodedata.normalize("NFC", name).replace("\\", "/")).casefold()


def _folded_tail(name: str) -> str:
    return EXTENSION.sub("", "/".join(_clean(name).casefold().split("/")[-2:]))
