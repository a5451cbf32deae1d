"""What a library's adapter provides. I pictures, H×W locations, E further rows, C channels."""

import importlib
import logging
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.encoders.checkpoint import WEIGHTS, Checkpoint, Config
from pipeline.encoders.spec import Colour
from pipeline.errors import PipelineError
from pipeline.system.tensors import Tensors

MOST_EXTRA = 16  # class and register tokens
PACKAGES = {"open_clip": "open_clip_torch"}  # where pip's name differs
ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_building = threading.RLock()  # transformers patches torch while it builds a model


class Description(NamedTuple):
    """All that a checkpoint's settings say. The fields are those of `Extraction`."""

    backbone: str
    config: Config
    size: int
    resampling: str  # the name of Pillow's filter, in lower case
    mean: Colour  # of red, green and blue between 0 and 1
    spread: Colour


class Features(NamedTuple):
    maps: Tensor  # (I, H, W, C)
    prefix: Tensor  # (I, E, C): any class token, then any registers

    @classmethod
    def of_maps(cls, maps: Tensor) -> Features:
        return cls(maps, maps[:, 0, :0])

    @classmethod
    def of_tokens(cls, tokens: Tensor, extra: int | None) -> Features:
        """Where `extra` is not known, there may be a class token."""
        side = math.isqrt(tokens.shape[1] - (extra or 0))
        extra = extra or int(tokens.shape[1] > side * side)
        if extra > MOST_EXTRA or side * side + extra != tokens.shape[1]:
            raise ValueError(f"its {tokens.shape[1]} tokens are no map of the picture")
        return cls(tokens[:, extra:].unflatten(1, (side, side)), tokens[:, :extra])

    @classmethod
    def of_rows(cls, rows: Tensor, grid: tuple[int, int]) -> Features:
        maps, extra = rows.tensor_split([grid[0] * grid[1]], 1)
        return cls(maps.unflatten(1, grid), extra.roll(1, 1))

    def tokens(self) -> Tensor:
        """As a transformer has them."""
        return torch.cat([self.prefix, self.maps.flatten(1, 2)], 1)

    def rows(self) -> Tensor:
        """As a store has them: the map row by row, and last the class token, which sums it up."""
        return torch.cat([self.maps.flatten(1, 2), self.prefix.roll(-1, 1)], 1)


class Network(NamedTuple):
    """A library's own module, in float32 on the CPU, and how to call it."""

    module: nn.Module
    run: Callable[..., Any]


@dataclass
class Adapter:
    """Builds one checkpoint's networks, with no file and no network connection.

    `config` may come from a stranger's pack: nothing in it may make the library read or fetch.
    """

    weight_files: ClassVar[tuple[str, ...]] = (WEIGHTS,)

    config: Config
    size: int
    vision: Tensors = field(default_factory=dict)  # none, to learn the shapes and the cost
    text: Tensors = field(default_factory=dict)  # what only a prior needs

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        """Without importing the library."""
        raise NotImplementedError

    @staticmethod
    def describe(checkpoint: Checkpoint, size: int | None) -> Description:
        """Without the weights. `size` replaces the checkpoint's own."""
        raise NotImplementedError

    def read(self, checkpoint: Checkpoint) -> None:
        """Fill `vision`, and `text` if there is a text side."""
        self.vision = checkpoint.tensors(*self.weight_files)

    def image_tower(self) -> Network:
        """From normalized pixels (I, 3, size, size) to `Features`."""
        raise NotImplementedError

    def image_head(self) -> Network:
        """With a text side: from `Features`, even of one location, to (I, D) as texts have."""
        raise NotImplementedError

    def text_tower(self) -> tuple[Network, Callable[[str], list[int]]]:
        """With a text side: from ids (B, T) to (B, D), and from a text to its ids."""
        raise NotImplementedError


@contextmanager
def library(name: str) -> Iterator[Any]:
    """Import one, which takes seconds, and use it quietly and without drawing random numbers."""
    with _building, ExitStack() as undo, warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise PipelineError(
                f"This encoder is built by {name}, which is not installed. Run `pip install "
                f"{PACKAGES.get(name, name)}`, and repeat the command."
            ) from error
        if name == "transformers":
            hidden = module.logging.set_tqdm_hook(
                lambda bar, a, k: bar(*a, **k | {"disable": True})
            )
            undo.callback(module.logging.set_tqdm_hook, hidden)
            # Weights that other threads load stay in their heaps once freed, doubling the memory.
            if ONE_THREAD not in os.environ:
                os.environ[ONE_THREAD] = "1"
                undo.callback(os.environ.pop, ONE_THREAD)
        yield module


class Uninitialized(TorchFunctionMode):
    """Modules built inside get no random weights, which would take seconds, and their memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        in_place = name.endswith("_") and not name.endswith("__")
        if (
            in_place
            and isinstance(target, nn.Parameter)
            and name not in ("copy_", "requires_grad_")
        ):
            return target
        return func(*args, **kwargs)


def grey(x: Tensor) -> Tensor:
    """For a network with one input channel, as some for X-rays have."""
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def colour(values: Any) -> Colour:
    """From one value, or three."""
    if len(values) not in (1, 3):
        raise ValueError(f"it takes {len(values)} bands, and pictures are read as three")
    red, green, blue = (float(value) for value in list(values) * (3 // len(values)))
    return red, green, blue
