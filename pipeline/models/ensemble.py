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
    factors: Tensor | None = None  # (B, 1) on this member's weight: 0 for a picture that it saw


class Ensemble(nn.Module):
    """The members know the same answers. Without a `temperature`, it is not calibrated.

    `closed` is a further factor on it for closed questions, on which models tend to be too sure.
    """

    def __init__(
        self,
        members: Sequence[Model],
        weights: Sequence[float] = (1.0,),
        temperature: float | None = None,
        binary: bool = False,
        closed: float = 1.0,
    ) -> None:
        super().__init__()
        self.members, self._registered = list(members), nn.ModuleList(members)
        self.weights, self.binary, self.closed = weights, binary, closed
        self.temperature, self.calibrated = temperature or 1.0, bool(temperature)

    def forward(self, offered: Sequence[Offered | None]) -> tuple[Tensor, list[Output]]:
        """From each member's view of B questions: logits (B, answers or choices), and outputs.

        A member with no view is left out.
        """
        outputs, each, weighted = [], [], []
        for member, weight, view in zip(self.members, self.weights, offered, strict=True):
            if view is None:
                continue
            outputs.append(apply(member, member.shape, view.batch))
            logits = _among(outputs[-1].logits.float(), view.slots)
            if view.factors is not None and view.slots is None and member.untrained is not None:
                # It has these answers only from the questions that it is being scored on.
                logits = logits.masked_fill((view.factors > 1) & member.untrained, ABSENT)
            each.append(logits)
            weighted.append(logits * (weight if view.factors is None else weight * view.factors))
        lowest = reduce(torch.minimum, each)  # no weight may make an absent choice look real
        return lowest.where(lowest <= ABSENT, reduce(torch.add, weighted)), outputs

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.closed != 1:
            logits = logits * self.closed ** -closedness(logits)
        return probabilities(logits, self.temperature, self.binary)


def closedness(logits: Tensor) -> Tensor:
    """(..., 1), near 1 where only two answers are in question, as for yes and no."""
    return nn.functional.pad(logits.softmax(-1), (0, 1)).topk(2).values.sum(-1, True).square()


def probabilities(logits: Tensor, temperature: float, binary: bool) -> Tensor:
    """Binary cross-entropy learns each answer's own chance, so those need not sum to 1."""
    return (logits / temperature).sigmoid() if binary else (logits / temperature).softmax(-1)


def _among(logits: Tensor, slots: Tensor | None) -> Tensor:
    if slots is None:
        return logits
    chosen = logits.gather(1, slots.clamp(0, logits.shape[1] - 1))
    return chosen.masked_fill(slots >= logits.shape[1], ABSENT).masked_fill(slots < 0, 2 * ABSENT)
