"""Features as the store keeps them: 8 bits with a range per image and channel, or float16."""

from typing import NamedTuple

import torch
from torch import Tensor


class Coded(NamedTuple):
    codes: Tensor  # (I, K, C) uint8 or float16
    ranges: Tensor | None  # (I, 2, C) float32, with uint8: value = ranges[0] + code × ranges[1]

    def split(self, images: int) -> list[Coded]:
        parts = (slice(start, start + images) for start in range(0, len(self.codes), images))
        ranges = self.ranges
        return [Coded(self.codes[p], None if ranges is None else ranges[p]) for p in parts]

    def decode(self) -> Tensor:
        """(I, K, C) float32."""
        values = self.codes.float()
        if self.ranges is None:
            return values
        return torch.addcmul(self.ranges[:, :1], values, self.ranges[:, 1:], out=values)

    def finite(self) -> Tensor:
        """(I,) whether each image's values are all numbers."""
        return (self.codes if self.ranges is None else self.ranges).isfinite().flatten(1).all(1)


def encode(features: Tensor, storage: str) -> Coded:
    if storage == "float16":
        return Coded(features.half(), None)
    values = features.to(torch.float32, copy=True)
    low = values.amin(1, keepdim=True)
    step = (values.amax(1, keepdim=True) - low) / 255
    codes = values.sub_(low).div_(step.clamp_min(1e-30)).add_(0.5).to(torch.uint8)
    return Coded(codes, torch.cat([low, step], 1))
