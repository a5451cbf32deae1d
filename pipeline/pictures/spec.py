"""The settings that decide which pixels a file gives."""

from typing import Protocol

Range = tuple[float, float]  # the values that are black and white

# Rules that give other pixels for the same file need another number.
#   1: each deep picture is scaled by its own extremes, and colour profiles are ignored.
#   2: of several frames or pages the first is used, and a deep PPM is stretched to its maximum.
PIXEL_RULES = 3


class PixelSpec(Protocol):
    """The part of an encoder's spec that is about pixels."""

    @property
    def size(self) -> int: ...
    @property
    def resampling(self) -> str: ...
    @property
    def decode(self) -> str: ...
    @property
    def pixel_rules(self) -> int: ...
    @property
    def range(self) -> Range | None: ...
    @property
    def window(self) -> str | None: ...
    @property
    def awaits_range(self) -> bool: ...
