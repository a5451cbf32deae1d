"""Reading a store. Readers take no lock and need no write access."""

import math
import operator
import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, examples
from pipeline.questions.matching import ImageMatcher
from pipeline.store import origins
from pipeline.store.catalogue import read_index, read_records
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder, open_folder
from pipeline.store.layout import GROUP, INDEX, MEND, TEXT, WEIGHTS, examine_layout
from pipeline.store.shards import ShardReader
from pipeline.system.console import counted
from pipeline.system.files import from_printable
from pipeline.system.shell import quoted
from pipeline.system.tensors import DamagedFileError, Tensors, checked_tensors

Name = str | os.PathLike[str] | SupportsIndex
Names = Name | Iterable[Name]


class FeatureStore:
    """The finished images of a store, as they stood when it was opened.

    It can be pickled, and read from threads and forked processes.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        thorough: bool = False,
        index: Mapping[str, origins.Entry] | None = None,
    ) -> None:
        """The names of an `index` stand in for the store's own."""
        self.folder = folder = open_folder(address)
        self.path, self.local = str(folder), folder.local
        self.layout, unsound = examine_layout(folder)
        if GROUP in unsound:
            raise PipelineError(f"{folder}/{GROUP} is missing, changed or damaged. {MEND}")
        self.identity = self.layout.identity
        index = read_index(folder) if index is None else dict(index)
        if index is None:
            raise PipelineError(f"{folder}/{INDEX} is missing or damaged. {MEND}")
        self.index = index
        records, self.damaged = read_records(folder, self.layout, math.inf if thorough else 0)
        self._places: dict[str, tuple[int, int]] = {}
        for keys, rows, locations, _ in records.values():
            self._places.update(zip(keys, zip(rows, locations, strict=True), strict=True))
        #: Paths relative to the images' folder.
        self.images = [name for name, entry in index.items() if entry.key in self._places]
        sizes = {name: size for r in records.values() for name, (size, _) in r.files.items()}
        self._shards = ShardReader(folder, self.layout, sizes)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> FeatureStore:
        return cls(path)

    def __len__(self) -> int:
        return len(self.images)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "matcher"}

    @cached_property
    def matcher(self) -> ImageMatcher:
        return ImageMatcher(self.index)

    def read(self, images: Names) -> Tensor:
        """Float32 (images, locations row by row, channels). Shorter box lists end in zeros."""
        keys, identity = self.keys(images), self.identity
        if not keys:
            return torch.empty(0, identity.locations - identity.extra, identity.channels)
        (codes, ranges), mask = self.read_coded(keys)
        values = Coded(codes[:, : codes.shape[1] - identity.extra], ranges).decode()
        return values if mask is None else values.mul_(mask[..., None])

    def locations(self, images: Names) -> list[int]:
        """How many locations each image has."""
        return [self._places[key][1] - self.identity.extra for key in self.keys(images)]

    def names(self, images: Names) -> list[str]:
        """The store's own name for each image, given in any way that a table of questions may."""
        single = isinstance(images, str) or not isinstance(images, Iterable)
        given = [_text(image) for image in ([images] if single else images)]  # type: ignore
        found = [name if name in self.index else self.matcher.match(name) for name in given]
        if absent := [name for name, match in zip(given, found, strict=True) if match is None]:
            raise PipelineError(f"{self.path} has no image named {examples(absent)}.")
        return [name for name in found if name is not None]

    def keys(self, images: Names) -> list[str]:
        """Each image's content hash, once its features are known to be here."""
        names = self.names(images)
        if lacking := [name for name in names if self.index[name].key not in self._places]:
            raise PipelineError(f"No features for {examples(lacking)}. {self.why_lacking()}")
        return [self.index[name].key for name in names]

    def folders(self) -> list[Path]:
        """Where the images came from, or where they lie now if they moved with the store."""
        distinct = sorted({entry.origin for entry in self.index.values()})
        return [Path(from_printable(origin)) for origin in distinct]

    def folder_of(self, name: str) -> Path:
        """The one of `folders` that a name of the store is relative to."""
        return Path(from_printable(self.index[name].origin))

    def check_current(self, names: Iterable[str]) -> None:
        """Refuse those of the store's names whose files are at hand, and have been changed."""
        if stale := origins.changed(self.folder, self.index, set(names)):
            count = counted(len(stale), "image has", "images have")
            raise self.changed_error(f"{count} changed", stale)

    def changed_error(self, problem: str, stale: Sequence[str]) -> PipelineError:
        """With the commands that extract these again."""
        by_origin = dict[str, list[str]]()
        for name in stale:
            by_origin.setdefault(self.index[name].origin, []).append(posixpath.dirname(name))
        folders = (Path(origin, posixpath.commonpath(dirs)) for origin, dirs in by_origin.items())
        commands = (quoted("--images", folder, "--features", self.path) for folder in folders)
        refresh = examples([f"`pipeline extract {command}`" for command in commands], 3)
        return PipelineError(
            f"{problem} since the extraction: {examples(stale)}. To bring the store up to date, "
            f"run {refresh}."
        )

    def why_lacking(self) -> str:
        """Explain names in the index that have no features."""
        if self.damaged:
            return f"The store {self.path} is damaged: {examples(self.damaged.values())}. {MEND}"
        return (
            f"The extraction into {self.path} is unfinished, or these images could not be decoded. "
            "Run `pipeline extract` again."
        )

    def read_coded(self, keys: Sequence[str]) -> tuple[Coded, Tensor | None]:
        """The stored values, extra rows included, and an (I, K) mask if some are padding."""
        rows, counts = zip(*(self._places[key] for key in keys), strict=True)
        arrays, damaged = self._shards.read(rows)
        if damaged:
            raise PipelineError(
                f"The store {self.path} is damaged: cannot read shard {examples(damaged)}. "
                + checksum_advice(self.folder)
            )
        (codes, *ranges), most = map(torch.from_numpy, arrays), max(counts)
        mask = None if min(counts) == most else torch.arange(most) < torch.tensor(counts)[:, None]
        return Coded(codes[:, :most], ranges[0] if ranges else None), mask

    def weights(self) -> Tensors:
        """The backbone that made the features; empty for imported ones."""
        identity = self.identity
        return stored_weights(self.folder, identity) if isinstance(identity, Extraction) else {}

    def text_weights(self) -> Tensors:
        """The backbone's side for questions; empty where it has none."""
        identity = self.identity
        return stored_text(self.folder, identity) if isinstance(identity, Extraction) else {}


def _text(image: Name) -> str:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return str(operator.index(image))


def checksum_advice(store: Folder) -> str:
    """For damage that leaves a file's size as it was, which `extract` does not look for."""
    return (
        f"To mend it, run `pipeline verify --drop-damaged --features {quoted(store)}`, "
        "and then the `pipeline extract`, `import` or `fit` command that made it."
    )


def stored_weights(store: Folder, identity: Extraction) -> Tensors:
    return _stored(store, WEIGHTS, identity.weights)


def stored_text(store: Folder, identity: Extraction) -> Tensors:
    return _stored(store, TEXT, identity.text) if identity.text else {}


def damaged_weights(store: Folder, identity: Extraction) -> list[str]:
    """Returns no error: a traceback keeps its file mapped, which Windows then cannot replace."""
    names = []
    for name, load in ((WEIGHTS, stored_weights), (TEXT, stored_text)):
        try:
            load(store, identity)
        except DamagedFileError:
            names.append(name)
    return names


def _stored(store: Folder, name: str, expected: str) -> Tensors:
    source = store.local / name if store.local else partial(store.read, name)
    return checked_tensors(source, expected, f"{store}/{name}", MEND)
