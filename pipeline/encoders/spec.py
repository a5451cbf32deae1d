"""All that decides a store's values. The list of images is no part of it."""

import hashlib
from typing import Any, Literal

import msgspec

from pipeline.encoders.resnet.layout import Place, output_shape


class Extraction(msgspec.Struct, frozen=True, tag="extraction", tag_field="source"):
    """Features computed from images."""

    backbone: str
    weights: str  # hash of the weights before the cut, tuned self-attention included
    stage: int
    block: int  # the last block of `stage` that is run
    size: int
    preprocessing: str
    precision: Literal["fp32", "bf16", "fp16", "int8"]
    attention: str | None  # the blocks with self-attention
    storage: Literal["uint8", "float16"]
    calibration: tuple[float, ...] | None = None  # int8: each convolution's largest output

    @property
    def cut(self) -> Place:
        return self.stage, self.block

    @property
    def grid(self) -> tuple[int, int]:
        side = output_shape(self.backbone, self.stage, self.size)[0]
        return side, side

    @property
    def locations(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def channels(self) -> int:
        return output_shape(self.backbone, self.stage, self.size)[1]


class Import(msgspec.Struct, frozen=True, tag="import", tag_field="source"):
    """Features made elsewhere."""

    channels: int
    locations: int  # the most that an image may have
    grid: tuple[int, int] | None  # None for a list of boxes
    storage: Literal["uint8", "float16"]


Identity = Extraction | Import


def describe(identity: Identity) -> dict[str, Any]:
    """Comparable, and short enough to show."""
    described = dict(msgspec.to_builtins(identity))
    if calibration := described.get("calibration"):
        described["calibration"] = hashlib.sha256(repr(list(calibration)).encode()).hexdigest()[:32]
    return described
