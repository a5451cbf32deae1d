"""Rows that are costly to make and are asked for again and again, kept in bounded memory."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK, MOST_BYTES = 16, 1 << 29
LEAST_SHARE = 0.25  # of the rows: fewer would save too little time for their memory


class Memo:
    """`make`, for numbers below `count`. It keeps the first rows, as many as fit in MOST_BYTES.

    They are made in fixed blocks, so that their rounding does not depend on who asked first.
    """

    def __init__(self, count: int, make: Callable[[NDArray], Sequence[Tensor]]) -> None:
        self._count, self._make, self._lock = count, make, threading.Lock()
        self._made, self._tables = set[int](), list[Tensor]()

    def __call__(self, numbers: NDArray) -> list[Tensor]:
        with self._lock:
            if not self._tables:
                self._keep(0)
            kept = numbers < len(self._tables[0])
            for block in set((numbers[kept] // BLOCK).tolist()) - self._made:
                self._keep(block)
        found = [table.index_select(0, torch.from_numpy(numbers * kept)) for table in self._tables]
        if not kept.all():
            others, owner = np.unique(numbers[~kept], return_inverse=True)
            for rows, made in zip(found, self._make(others), strict=True):
                rows[torch.from_numpy(~kept)] = made[torch.from_numpy(owner)]
        return found

    def _keep(self, block: int) -> None:
        some = range(self._count)[block * BLOCK : (block + 1) * BLOCK]
        parts = self._make(np.array(some))
        if not self._tables:
            blocks = max(1, MOST_BYTES // (BLOCK * sum(part[0].nbytes for part in parts)))
            blocks = blocks if blocks * BLOCK >= LEAST_SHARE * self._count else 1
            length = min(self._count, blocks * BLOCK)
            self._tables = [part.new_empty(length, *part.shape[1:]) for part in parts]
        for table, part in zip(self._tables, parts, strict=True):
            table[some.start : some.stop] = part
        self._made.add(block)
