"""Getting batches to the device before the step asks for them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.system.threads import map_ahead

GPU_READERS = 4


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Apply `function` to every tensor in tuples of tuples, named or not."""
    if isinstance(nest, tuple):
        return getattr(nest, "_make", tuple)(map_tensors(function, part) for part in nest)
    return function(nest) if isinstance(nest, Tensor) else nest


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_each_core[Item, Nest](
    function: Callable[[Item], Nest], items: Iterable[Item], count: int, device: torch.device
) -> Generator[Nest]:
    """`map` over `count` items, one to a core, so that none waits for another after each layer.

    A few items share the cores out.
    """
    if device.type != "cpu" or count < 2:
        yield from map(function, items)
        return

    def alone(item: Item) -> Nest:
        torch.set_num_threads(max(1, cores // count))
        return function(item)

    with using_threads(cores := torch.get_num_threads()):
        yield from map_ahead(alone, items, cores, 2 * cores)


def prefetched[Item, Nest](
    make: Callable[[Item], Nest], items: Iterable[Item], device: torch.device
) -> Generator[Nest]:
    """Each item's tensors on the device. Only a few are made ahead, so memory stays flat."""
    if device.type == "cpu":
        return map_ahead(make, items, threads=1, ahead=2)
    if device.type == "mps":  # it takes commands from one thread only, and `make` may give some
        return (map_tensors(lambda tensor: tensor.to(device), make(item)) for item in items)
    copying, computing = _copying_stream(device), torch.cuda.current_stream(device)

    def send(tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        np.copyto(pinned.numpy(), tensor.numpy())  # torch would start a team of threads for each
        sent = pinned.to(device, non_blocking=True)
        sent.record_stream(computing)
        return sent

    def load(item: Item) -> Nest:
        with torch.cuda.stream(copying):
            nest = map_tensors(send, make(item))
        copying.synchronize()  # holds up this reader only
        return nest

    return map_ahead(load, items, GPU_READERS, 2 * GPU_READERS)


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out its few streams in turn. Those of high priority never record a graph here.
    return torch.cuda.Stream(device, priority=-1)
