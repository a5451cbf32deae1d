"""What a file of features made elsewhere offers to the importer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from numpy.typing import NDArray


class Item(NamedTuple):
    name: str
    key: str
    load: Callable[[], NDArray]  # (K, C); never called for content that the store has


class Foreign(NamedTuple):
    channels: int
    locations: int
    grid: tuple[int, int] | None
    total: int | None  # of images, where known without reading them
    items: Callable[[], Iterator[Item]]
