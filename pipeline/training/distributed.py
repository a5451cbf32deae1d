"""Training on several processes under torchrun. With one process, all of this does nothing."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn

from pipeline.errors import PipelineError
from pipeline.system import console
from pipeline.system.devices import claim_device
from pipeline.system.threads import cores

# A rank that hangs ends the job soon. Only the leader's own work, such as a cache, may take hours.
STEP_TIMEOUT, LEADER_TIMEOUT = timedelta(minutes=10), timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    patient: Any = None  # a process group for waiting on the leader

    @property
    def leads(self) -> bool:
        """Only the leader writes and prints."""
        return self.rank == 0

    def on_leader[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action` once. Every rank waits, and gets its result or its refusal."""
        if self.count == 1:
            return action()
        outcome: list = [None]
        if self.leads:
            threads = torch.get_num_threads()
            torch.set_num_threads(cores())  # torchrun gives each rank one, and the others are idle
            try:
                outcome = [action()]
            except (PipelineError, OSError) as error:
                outcome = [error]
            finally:
                torch.set_num_threads(threads)
        distributed.broadcast_object_list(outcome, 0, self.patient, torch.device("cpu"))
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

    def wrap(self, network: nn.Module, all_used: bool) -> nn.Module:
        if self.count == 1:
            return network
        # Buffers never change, and hold the whole frozen ResNet. Torch has renamed this switch.
        replicate, switch = nn.parallel.DistributedDataParallel, "forward_sync_buffers"
        switch = (
            switch if switch in inspect.signature(replicate).parameters else "broadcast_buffers"
        )
        return replicate(network, find_unused_parameters=not all_used, **{switch: False})  # type: ignore[arg-type]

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
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
                os.environ.setdefault(name, loopback)
    backend = "cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=STEP_TIMEOUT)
    patient = distributed.new_group(timeout=LEADER_TIMEOUT, backend="gloo")
    ranks = Ranks(where, distributed.get_rank(), count, patient)
    try:
        with console.silenced(not ranks.leads):
            yield ranks
    finally:
        distributed.destroy_process_group()
