"""Preparing an image's locations for a model: their scale, and where each one is."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

WAVES = 8  # per axis, each as a sine and a cosine
# Adam moves all of a unit's weights together, so with values near 1 a single step is enough to
# recognise a training image. Smaller values make the model learn what images share first.
STANDARD_SPREAD = 0.1


class Locations(nn.Module):
    """Has no trained weights, so cached features need no gradient."""

    code: Tensor | None
    shift: Tensor | None
    scale: Tensor | None

    def __init__(self, channels: int, normalize: str, grid: tuple[int, int] | None) -> None:
        """With a `grid`, channels that give each location's position are appended."""
        super().__init__()
        lengths = {"none": None, "unit": 1.0, "standard": STANDARD_SPREAD * channels**0.5}
        self.length, standard = lengths[normalize], normalize == "standard"
        self.register_buffer("shift", torch.zeros(channels) if standard else None)
        self.register_buffer("scale", torch.ones(channels) if standard else None)
        code = None if grid is None else position_code(*grid)
        self.register_buffer("code", code, persistent=False)
        self._features = channels
        self.channels = channels + (0 if code is None else code.shape[1])

    def calibrate(self, samples: Iterable[Tensor]) -> None:
        """Measure each channel's mean and spread on (locations, C) samples of training images."""
        assert self.shift is not None and self.scale is not None
        # Summed on the host, since mps has no float64.
        count, sums = 0, torch.zeros(2, len(self.shift), dtype=torch.float64)
        for v in samples:
            variance, mean = (t.cpu().double() for t in torch.var_mean(v.float(), 0, correction=0))
            count, sums = count + len(v), sums + len(v) * torch.stack([mean, variance + mean**2])
        mean, square = sums / count
        variance = (square - mean**2).clamp_min(0)
        # The floor keeps a channel that is silent in the sample from being blown up later.
        scale = (1 / (variance.sqrt() + 0.01 * variance.mean().sqrt() + 1e-12)).float()
        self.scale.copy_(scale)
        self.shift.copy_((-mean * scale).float())

    def spread(self, prepared: Tensor) -> Tensor | float:
        """The typical size of one value of `forward`'s result."""
        if self.length is not None:
            return self.length / self._features**0.5
        return prepared.detach()[..., : self._features].float().square().mean().sqrt()

    def forward(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        """May overwrite `v`, unless it needs a gradient."""
        v = v.float()
        spare = None if v.requires_grad else v
        if self.shift is not None and self.scale is not None:
            v = torch.addcmul(self.shift, v, self.scale, out=spare)
        if self.length is not None:
            norm = torch.linalg.vector_norm(v, dim=-1, keepdim=True)
            v = torch.mul(v, self.length / norm.clamp_min(1e-6), out=spare)
        if self.code is None:
            return v.to(dtype)
        joined = v.new_empty(*v.shape[:2], self.channels, dtype=dtype)
        joined[..., : v.shape[2]], joined[..., v.shape[2] :] = v, self.code
        return joined


def position_code(rows: int, columns: int) -> Tensor:
    """(K, 4·WAVES). The slowest wave is monotonic across the picture, which "left of" needs."""
    axes = [(torch.arange(count) + 0.5) / count for count in (rows, columns)]
    angles = torch.cartesian_prod(*axes)[..., None] * torch.pi * torch.arange(1, WAVES + 1)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)
