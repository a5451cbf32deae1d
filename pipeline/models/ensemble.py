"""Several models as one: a weighted sum of their logits. A single model is an ensemble of one."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.models.interface import Batch, Model, Output, apply

ABSENT = -1e4  # the logit of a choice that cannot be scored; twice that, of one that is not there


class Offered(NamedTuple):
    """A batch, with its questions' choices if they have any."""

    batch: Batch
    slots: Tensor | None  # (B, most) each choice's place among the logits; -1 past a row's last


class Ensemble(nn.Module):
    """The members know the same answers. Without a `temperature`, it is not calibrated."""

    def __init__(
        self,
        members: Sequence[Model],
        weights: Sequence[float] = (1.0,),
        temperature: float | None = None,
        binary: bool = False,
    ) -> None:
        super().__init__()
        self.members, self._registered = list(members), nn.ModuleList(members)
        self.weights, self.binary = weights, binary
        self.temperature, self.calibrated = temperature or 1.0, bool(temperature)

    def forward(self, offered: Sequence[Offered]) -> tuple[Tensor, list[Output]]:
        """From each member's view of B questions: logits (B, answers or choices), and outputs."""
        outputs, each = [], []
        for member, (batch, slots) in zip(self.members, offered, strict=True):
            outputs.append(apply(member, member.shape, batch))
            each.append(_among(outputs[-1].logits.float(), slots))
        total = sum(weight * logits for weight, logits in zip(self.weights, each, strict=True))
        lowest = reduce(torch.minimum, each)  # no weight may make an absent choice look real
        return lowest.where(lowest <= ABSENT, total), outputs

    def probabilities(self, logits: Tensor) -> Tensor:
        return probabilities(logits, self.temperature, self.binary)


def probabilities(logits: Tensor, temperature: float, binary: bool) -> Tensor:
    """Binary cross-entropy learns each answer's own chance, so those need not sum to 1."""
    return (logits / temperature).sigmoid() if binary else (logits / temperature).softmax(-1)


def _among(logits: Tensor, slots: Tensor | None) -> Tensor:
    if slots is None:
        return logits
    chosen = logits.gather(1, slots.clamp(0, logits.shape[1] - 1))
    return chosen.masked_fill(slots >= logits.shape[1], ABSENT).masked_fill(slots < 0, 2 * ABSENT)
