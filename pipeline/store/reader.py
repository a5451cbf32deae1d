"""Reading a store. Readers take no lock and need no write access."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, examples
from pipeline.store.catalogue import read_index, read_records
from pipeline.store.coding import Coded
from pipeline.store.folder import Folder, open_folder
from pipeline.store.layout import INDEX, MEND, WEIGHTS, read_layout
from pipeline.system.tensors import Tensors, checked_tensors


class FeatureStore:
    """The finished images of a store, as they stood when it was opened."""

    def __init__(self, address: str | os.PathLike[str], thorough: bool = False) -> None:
        self.folder = folder = open_folder(address)
        self.path = str(folder)
        self.layout = read_layout(folder)
        self.identity = self.layout.identity
        index = read_index(folder)
        if index is None:
            raise PipelineError(f"{folder}/{INDEX} is missing or damaged. {MEND}")
        self.index = index
        records, self.damaged = read_records(folder, self.layout, thorough)
        self._places = {
            key: place
            for record in records.values()
            for key, *place in zip(record.keys, record.rows, record.locations, strict=True)
        }
        #: Paths relative to the images' folder.
        self.images = [name for name, entry in index.items() if entry.key in self._places]
        rows = (max(records, default=0) + 1) * self.layout.shard_rows
        self._arrays = [
            self.layout.open_array(folder.kvstore(name), name, rows) for name in self.layout.arrays
        ]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "FeatureStore":
        return cls(path)

    def __len__(self) -> int:
        return len(self.images)

    def read(self, images: Iterable[str]) -> Tensor:
        """Float32 (images, locations row by row, channels). Shorter box lists end in zeros."""
        keys = self.keys(images)
        if not keys:
            return torch.empty(0, self.identity.locations, self.identity.channels)
        coded, mask = self.read_coded(keys)
        return coded.decode() if mask is None else coded.decode() * mask[..., None]

    def locations(self, images: Iterable[str]) -> list[int]:
        """How many locations each image has."""
        return [self._places[key][1] for key in self.keys(images)]

    def keys(self, images: Iterable[str]) -> list[str]:
        """Each image's content hash, once its features are known to be here."""
        names = [images] if isinstance(images, str) else [os.fspath(name) for name in images]
        if absent := [name for name in names if name not in self.index]:
            raise PipelineError(f"{self.path} has no image named {examples(absent)}.")
        if lacking := [name for name in names if self.index[name].key not in self._places]:
            raise PipelineError(f"No features for {examples(lacking)}. {self.why_lacking()}")
        return [self.index[name].key for name in names]

    def folders(self) -> list[Path]:
        """Where the images came from."""
        return [Path(origin) for origin in sorted({entry.origin for entry in self.index.values()})]

    def why_lacking(self) -> str:
        """Explain names in the index that have no features."""
        if self.damaged:
            return f"The store {self.path} is damaged: {examples(self.damaged.values())}. {MEND}"
        return (
            f"The extraction into {self.path} is unfinished, or these images could not be decoded. "
            "Run `pipeline extract` again."
        )

    def read_coded(self, keys: Sequence[str]) -> tuple[Coded, Tensor | None]:
        """The stored values, and an (I, K) mask of real locations if some are padding."""
        rows, counts = np.array([self._places[key] for key in keys]).T
        most = int(counts.max())
        try:
            reads = [array[rows].read() for array in self._arrays]
            codes, *ranges = (torch.from_numpy(read.result()) for read in reads)
        except ValueError as error:
            if "UNAVAILABLE" in str(error) or "ABORTED" in str(error):
                raise PipelineError(
                    f"{self.path} cannot be reached. Repeat the command when it is back."
                ) from error
            raise self._damage(rows) from error
        mask = None if counts.min() == most else torch.arange(most) < torch.tensor(counts)[:, None]
        return Coded(codes[:, :most], ranges[0] if ranges else None), mask

    def weights(self) -> Tensors:
        """The backbone that made the features; empty for imported ones."""
        if not isinstance(self.identity, Extraction):
            return {}
        return stored_weights(self.folder, self.identity)

    def _damage(self, rows: Iterable[int]) -> PipelineError:
        files = set()
        for row in rows:
            names = self.layout.shard_files(row // self.layout.shard_rows)
            for name, array in zip(names, self._arrays, strict=True):
                if array[row].read().exception() is not None:
                    files.add(name)
        return PipelineError(
            f"The store {self.path} is damaged: cannot read shard {examples(sorted(files))}. "
            f"`pipeline verify` lists all damage. {MEND}"
        )


def stored_weights(store: Folder, identity: Extraction) -> Tensors:
    name = f"{store}/{WEIGHTS}"
    return checked_tensors(lambda: store.read(WEIGHTS), identity.weights, name, MEND)
