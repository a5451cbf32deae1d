"""Ragged batches without wasted work: words in questions, and questions on images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Grouping:
    """Members packed group after group. Built on the host, so no step waits to learn a size."""

    counts: list[int]  # members of each group
    owner: Tensor  # each member's group
    position: Tensor  # its place in the group, from 0

    @classmethod
    def of(cls, counts: NDArray) -> "Grouping":
        owner, position = unroll(counts)
        return cls(counts.tolist(), torch.from_numpy(owner), torch.from_numpy(position))

    def to(self, device: torch.device) -> "Grouping":
        owner, position = (t.to(device, non_blocking=True) for t in (self.owner, self.position))
        return replace(self, owner=owner, position=position)

    def one_each(self) -> "Grouping":
        """The same members, each in a group of its own."""
        owner = torch.arange(len(self.owner), device=self.owner.device)
        return Grouping([1] * len(owner), owner, torch.zeros_like(owner))

    @property
    def width(self) -> int:
        return max(self.counts)

    def pad(self, packed: Tensor, fill: float = 0) -> Tensor:
        """(members, ...) to (groups, width, ...)."""
        shape = (len(self.counts), self.width)
        padded = packed.new_full((shape[0] * shape[1], *packed.shape[1:]), fill)
        return padded.index_copy_(0, self._slots(), packed).unflatten(0, shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots())

    def spread(self, per_group: Tensor) -> Tensor:
        """(groups, ...) to (members, ...)."""
        return per_group.index_select(0, self.owner)

    def _slots(self) -> Tensor:
        return self.owner * self.width + self.position


def unroll(counts: NDArray) -> tuple[NDArray, NDArray]:
    """For counts [2, 3], the owners [0, 0, 1, 1, 1] and the positions [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


@dataclass(frozen=True)
class Words:
    """A batch's questions, with no padding."""

    tokens: Tensor  # (T,)
    questions: Grouping  # the words of each question
    pairs: Grouping  # for each word, the words of its question

    @classmethod
    def of(cls, tokens: NDArray, lengths: NDArray) -> "Words":
        pairs = Grouping.of(np.repeat(lengths, lengths))
        return cls(torch.from_numpy(tokens).long(), Grouping.of(lengths), pairs)

    def to(self, device: torch.device) -> "Words":
        tokens = self.tokens.to(device, non_blocking=True)
        return Words(tokens, self.questions.to(device), self.pairs.to(device))
