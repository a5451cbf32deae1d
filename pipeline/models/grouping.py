"""Ragged batches without wasted work: words in questions, and questions on images."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Grouping(NamedTuple):
    """Members packed group after group. Built on the host, so no step waits to learn a size."""

    groups: int
    width: int  # members of the largest
    owner: Tensor  # each member's group
    position: Tensor  # its place in the group, from 0

    @classmethod
    def of(cls, counts: NDArray) -> Grouping:
        owner, position = unroll(counts)
        return cls(len(counts), int(counts.max()), *map(torch.from_numpy, (owner, position)))

    def one_each(self) -> Grouping:
        """The same members, each in a group of its own."""
        owner = torch.arange(len(self.owner), device=self.owner.device)
        return Grouping(len(owner), 1, owner, torch.zeros_like(owner))

    def counts(self) -> Tensor:
        """The members of each group. On a GPU, this would wait for it."""
        return self.owner.bincount(minlength=self.groups)

    def pad(self, packed: Tensor, fill: float = 0) -> Tensor:
        """(members, ...) to (groups, width, ...)."""
        shape = (self.groups, self.width)
        padded = packed.new_full((shape[0] * shape[1], *packed.shape[1:]), fill)
        return padded.index_copy_(0, self._slots(), packed).unflatten(0, shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots())

    def spread(self, per_group: Tensor) -> Tensor:
        """(groups, ...) to (members, ...)."""
        return per_group.index_select(0, self.owner)

    def sum(self, packed: Tensor) -> Tensor:
        """(members, units) to (groups, units)."""
        if packed.device.type != "cpu" or not packed.requires_grad:  # a GPU adds in no fixed order
            return self.pad(packed).sum(1)
        return packed.new_zeros(self.groups, packed.shape[1]).index_add_(0, self.owner, packed)

    def mean(self, packed: Tensor) -> Tensor:
        """(members, units) to (groups, units)."""
        return self.pad(packed).sum(1) / self.pad(torch.ones_like(packed[:, :1])).sum(1)

    def _slots(self) -> Tensor:
        return torch.add(self.position, self.owner, alpha=self.width)


def unroll(counts: NDArray) -> tuple[NDArray, NDArray]:
    """For counts [2, 3], the owners [0, 0, 1, 1, 1] and the positions [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


class Words(NamedTuple):
    """A batch's questions, with no padding."""

    tokens: Tensor  # (T,)
    questions: Grouping  # the words of each question
    pairs: Grouping  # for each word, the words of its question
    unseen: Tensor | None = None  # (T, units): vectors of words new to the run, zero elsewhere

    @classmethod
    def of(cls, tokens: NDArray, lengths: NDArray, unseen: Tensor | None = None) -> Words:
        pairs = Grouping.of(np.repeat(lengths, lengths))
        return cls(torch.from_numpy(tokens).long(), Grouping.of(lengths), pairs, unseen)
