"""The light model's attention: find, look beside what was found, and count."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.interface import Batch
from pipeline.models.locations import position_code
from pipeline.models.top_down import pool

UNITS, GLIMPSES = 64, 4
# Attention that sharpens slowly finds what is asked for before it can memorise the pictures.
SHARPNESS, OUTPUT_GAIN, NOISE_SHARE = 0.3, 0.3, 0.4
NEARNESS = 0.1  # at first a step of n places has the logit -NEARNESS·n²


class Step(nn.Linear):
    """Moves attention along one axis, by a distribution of steps that the question chooses."""

    steps: Tensor
    start: Tensor

    def __init__(self, units: int, side: int) -> None:
        super().__init__(units, GLIMPSES * (2 * side - 1))
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        places, lengths = torch.arange(side), torch.arange(1 - side, side)
        self.register_buffer("steps", places[:, None] - places + side - 1, persistent=False)
        self.register_buffer("start", -NEARNESS * lengths.square(), persistent=False)

    def forward(self, question: Tensor) -> Tensor:
        """(B, G, to, from)."""
        logits = super().forward(question).float().unflatten(1, (GLIMPSES, -1))
        return (logits + self.start).softmax(-1)[..., self.steps]


class Glimpses(nn.Module):
    """Without a grid, as for boxes, nothing is beside anything."""

    code: Tensor

    def __init__(
        self, channels: int, grid: tuple[int, int] | None, question_units: int, outputs: int
    ) -> None:
        super().__init__()
        self.grid = grid
        self.project, self.mix = nn.Linear(channels, UNITS), nn.Linear(UNITS, UNITS)
        self.queries = nn.Linear(question_units, 2 * GLIMPSES * UNITS)
        self.output = nn.Linear(GLIMPSES * ((2 if grid else 1) * UNITS + 1), outputs)
        if grid:
            self.register_buffer("code", position_code(*grid), persistent=False)
            self.place = nn.Linear(self.code.shape[1], UNITS, bias=False)
            self.down, self.across = (Step(question_units, side) for side in grid)

    def forward(
        self, v: Tensor, question: Tensor, batch: Batch, noise: float
    ) -> tuple[Tensor, Tensor]:
        """From (I, K, C) and (B, U), return (B, outputs) and the attention (B, K)."""
        images, K = batch.images, v.shape[1]
        x = self.project(v) + self.place(self.code) if self.grid else self.project(v)
        x = functional.layer_norm(x + self.mix(functional.gelu(x)), (UNITS,))
        queries = images.pad(self.queries(question).unflatten(1, (-1, UNITS)))
        s = images.unpad((queries.flatten(1, 2) @ x.mT).unflatten(1, queries.shape[1:3])).float()
        s = s * (SHARPNESS / math.sqrt(UNITS))  # (B, 2G, K)
        share: Tensor | float = 8 / K
        if batch.mask is not None:  # padding is not counted, or a batch's other images would be
            real = images.spread(batch.mask)
            s, share = s.masked_fill(~real[:, None], -1e4), 8 / real.sum(1, keepdim=True)
        sought, counted = s.chunk(2, 1)
        alpha = sought.softmax(-1)
        if self.grid:
            beside = self.down(question) @ alpha.unflatten(2, self.grid) @ self.across(question).mT
            beside = functional.normalize(beside.flatten(2).float() + 1e-6, 1, -1)
            alpha = torch.cat([alpha, beside], 1)
        seen = pool(images.pad(alpha), x, images, NOISE_SHARE * noise or None).flatten(1)
        counts = counted.sigmoid().sum(-1) * share - 4  # gates that are not normalised add up
        return self.output(OUTPUT_GAIN * torch.cat([seen, counts], 1)), alpha.mean(1)
