"""Preparing an image's locations for a model: their scale, and where each one is."""

import torch
from torch import Tensor, nn

WAVES = 8  # per axis, each as a sine and a cosine


class Locations(nn.Module):
    """Has no weights, so cached features need no gradient."""

    code: Tensor | None

    def __init__(self, channels: int, normalize: str, grid: tuple[int, int] | None) -> None:
        """With a `grid`, channels that give each location's position are appended."""
        super().__init__()
        self.length = {"none": None, "unit": 1.0, "rms": channels**0.5}[normalize]
        code = None if grid is None else position_code(*grid)
        self.register_buffer("code", code, persistent=False)
        self.channels = channels + (0 if code is None else code.shape[1])

    def forward(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        if self.length is not None:
            norm = torch.linalg.vector_norm(v, dim=-1, keepdim=True)
            v = v * (self.length / norm.clamp_min(1e-6))
        v = v.to(dtype)
        if self.code is None:
            return v
        return torch.cat([v, self.code.to(dtype).expand(len(v), -1, -1)], -1)


def position_code(rows: int, columns: int) -> Tensor:
    """(K, 4·WAVES). The slowest wave is monotonic across the picture, which "left of" needs."""
    axes = [(torch.arange(count) + 0.5) / count for count in (rows, columns)]
    angles = torch.cartesian_prod(*axes)[..., None] * torch.pi * torch.arange(1, WAVES + 1)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)
