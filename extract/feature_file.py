"""What a file of features made elsewhere offers to the importer."""

from collections.abc import Callable, Generator
from typing import NamedTuple

from numpy.typing import NDArray


class Item(NamedTuple):
    name: str
    key: str
    load: Callable[[], NDArray]  # (K, C); not needed for content that the store has


class TruncatedRow(NamedTuple):
    """A row that breaks off. A writer that was stopped and restarted repeats it, whole."""

    name: str
    problem: str


class FeatureFile(NamedTuple):
    channels: int
    locations: int
    grid: tuple[int, int] | None
    total: int | None  # of images, where known without reading them
    items: Callable[[], Generator[Item | TruncatedRow]]
