"""Where a batch's features come from: a store, or pictures that have just been encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.store.coding import Coded


class FeatureSource(Protocol):
    local: Path | None  # a folder in which to cache what follows from the features

    def read_coded(self, keys: Sequence[str]) -> tuple[Coded, Tensor | None]: ...


class Encoded:
    """Single pictures' features, in memory."""

    local: Path | None = None

    def __init__(self, features: Mapping[str, Coded]) -> None:
        self._features = features

    def read_coded(self, keys: Sequence[str]) -> tuple[Coded, Tensor | None]:
        codes, ranges = zip(*(self._features[key] for key in keys), strict=True)
        return Coded(torch.cat(codes), None if ranges[0] is None else torch.cat(ranges)), None


@dataclass(frozen=True)
class Images:
    """The picture of each question."""

    names: list[str]
    keys: list[str]  # distinct, in order of first appearance
    of_question: NDArray[np.int64]

    @classmethod
    def of(cls, names: Sequence[str], keys: Sequence[str], of_question: NDArray) -> Images:
        """From lists that may repeat a key, or hold pictures that no question asks about."""
        used = of_question[np.sort(np.unique(of_question, return_index=True)[1])].tolist()
        name_of = {keys[at]: names[at] for at in used}
        numbers = {key: number for number, key in enumerate(name_of)}
        renumbered = np.array([numbers.get(key, -1) for key in keys], np.int64)
        return cls(list(name_of.values()), list(name_of), renumbered[of_question])

    def take(self, rows: NDArray) -> Images:
        return Images.of(self.names, self.keys, self.of_question[rows])

    def each_key(self) -> list[str]:
        return [self.keys[at] for at in self.of_question.tolist()]
