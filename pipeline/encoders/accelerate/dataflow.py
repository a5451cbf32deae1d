"""Watching one run of a module, to learn which layer feeds which, and how much work it is."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(eq=False)
class Value:
    """A tensor. Each operation counts as the innermost module's in which it ran."""

    maker: nn.Module | None = None
    users: set[nn.Module | None] = field(default_factory=set)


class Dataflow(TorchFunctionMode):
    """Linear layers and attention only give zeros, so the run is quick and means nothing.

    torch.fx would give a graph, but cannot trace most whole networks, and patches every thread.
    """

    def __init__(self, module: nn.Module, example: Callable[[], Any]) -> None:
        super().__init__()
        self.flop = 0
        #: For each module that ran, in order: the first argument and the result of each call.
        self.calls: dict[nn.Module, list[tuple[Value, Value]]] = {}
        self._values = WeakIdKeyDictionary()
        self._running: list[tuple[nn.Module | None, Value]] = [(None, Value())]
        with ExitStack() as hooks, torch.no_grad(), self:
            for part in module.modules():
                hooks.enter_context(part.register_forward_pre_hook(self._enter))
                hooks.enter_context(part.register_forward_hook(self._leave))
            self.result = example()
        for tensor in _tensors(self.result):
            self.value(tensor).users.add(None)

    def value(self, tensor: Any) -> Value:
        return self._values.setdefault(tensor, Value()) if isinstance(tensor, Tensor) else Value()

    def follower(self, layer: nn.Module) -> nn.Module | None:
        """The one module that reads a layer's result, where each of the two runs only once."""
        (_, result), *again = self.calls[layer]
        if again or len(result.users) != 1 or (user := next(iter(result.users))) is None:
            return None
        return user if [given for given, _ in self.calls.get(user, ())] == [result] else None

    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        self._running.append((module, self.value(args[0] if args else None)))

    def _leave(self, module: nn.Module, args: Sequence[Any], result: Any) -> None:
        self.calls.setdefault(module, []).append((self._running.pop()[1], self.value(result)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, module = kwargs or {}, self._running[-1][0]
        given = _tensors((args, kwargs))
        if func is functional.dropout:  # it does nothing in a frozen module
            return given[0]
        if func is functional.linear:
            result = given[0].new_zeros(*given[0].shape[:-1], len(given[1]))
        elif func is functional.scaled_dot_product_attention:
            result = given[0].new_zeros(*given[0].shape[:-1], given[2].shape[-1])
        else:
            result = func(*args, **kwargs)
        made = _tensors(result)
        if made or func is Tensor.__setitem__:  # to read a shape is no use of the values
            for tensor in given:
                self.value(tensor).users.add(module)
        for tensor in made:
            self._values[tensor] = Value(module)
        self.flop += _flop(getattr(func, "__name__", ""), given, made)
        return result


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _flop(name: str, given: list[Tensor], made: list[Tensor]) -> int:
    if name in ("linear", "matmul", "__matmul__", "bmm"):
        return 2 * made[0].numel() * given[0].shape[-1]
    if name == "conv2d":
        return 2 * made[0].numel() * given[1].shape[1:].numel()
    if name == "scaled_dot_product_attention":
        return 4 * made[0].numel() * given[1].shape[-2]
    return 0
