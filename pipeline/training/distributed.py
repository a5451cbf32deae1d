"""Training on several processes under torchrun. With one process, all of this does nothing."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn

from pipeline.errors import PipelineError
from pipeline.system import console
from pipeline.system.devices import claim_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes and prints."""
        return self.rank == 0

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Run `action` once. Every rank waits, and gets its result or its refusal."""
        if self.count == 1:
            return action()
        outcome: list = [None]
        if self.leads:
            try:
                outcome = [action()]
            except (PipelineError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def share(self, rows: NDArray, images: NDArray) -> NDArray:
        """This rank's part of a global batch: whole images, so none is read twice. May be empty."""
        firsts = np.flatnonzero(np.diff(images[rows], prepend=-1))
        edges = np.append(firsts, len(rows))
        even = np.arange(self.count + 1) * len(rows) / self.count
        cuts = edges[np.abs(edges[:, None] - even).argmin(0)]
        return rows[cuts[self.rank] : cuts[self.rank + 1]]

    def wrap(self, network: nn.Module) -> nn.Module:
        if self.count == 1:
            return network
        # Buffers never change, and hold the whole frozen ResNet. Torch has renamed this switch.
        replicate, switch = nn.parallel.DistributedDataParallel, "forward_sync_buffers"
        switch = (
            switch if switch in inspect.signature(replicate).parameters else "broadcast_buffers"
        )
        return replicate(network, **{switch: False})  # type: ignore[arg-type]

    def total(self, value: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(value)
        return value


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    count = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if count == 1:
        yield Ranks(claim_device(device))
        return
    if device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    where = claim_device(device)
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count):  # one machine needs no outside address
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo"
    # The others wait while the leader fills finetune's cache, which can take hours.
    distributed.init_process_group(backend, timeout=timedelta(days=1))
    ranks = Ranks(where, distributed.get_rank(), count)
    try:
        with console.silenced(not ranks.leads):
            yield ranks
    finally:
        distributed.destroy_process_group()
