"""One pass that speeds up any frozen module. It knows torch's layers, and no architecture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.encoders.accelerate.attention import PlainAttention
from pipeline.encoders.accelerate.convolution import Convolution
from pipeline.encoders.accelerate.dataflow import Dataflow
from pipeline.encoders.accelerate.int8 import CENTRED, LOW, Int8Linear, Quantizer
from pipeline.encoders.accelerate.linear import Linear, activation_of
from pipeline.system.devices import DTYPES, has_bf16


class Accelerated:
    """`run`, which calls `module`, on the fastest kernels at hand. Threads may share one.

    The module comes in float32 on the CPU, and is changed in place. `run` is tried once on
    `example`. Only the products take `precision`: sums and norms stay in float32, as under
    autocast. Without a precision, it is bfloat16 where that is native.
    """

    def __init__(
        self,
        module: nn.Module,
        run: Callable[..., Any],
        example: tuple[Any, ...],
        device: torch.device,
        precision: str | None = None,
    ) -> None:
        native = torch.bfloat16 if has_bf16(device) else torch.float32
        self._run, self.device, self.dtype = run, device, DTYPES.get(precision or "", native)
        flow = Dataflow(module.eval().requires_grad_(False), lambda: run(*example))
        linear = [layer for layer in flow.calls if type(layer) is nn.Linear]
        convolutions = [layer for layer in flow.calls if _is_plain_convolution(layer)]
        # Before the move, which would hide from `flow` whose weights these are.
        own = {m for m in (*linear, *convolutions) if flow.value(m.weight).users == {m}}
        module.to(device)
        self._replace_linear(flow, linear, own, precision == "int8")
        for layer in convolutions:
            _replace(layer, self._convolution(flow, layer), layer in own)

    def __call__(self, *inputs: Any) -> Any:
        with self._arithmetic():
            return self._run(*inputs)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        kind, half = self.device.type, self.dtype != torch.float32
        with (
            torch.no_grad(),
            torch.autocast(kind, self.dtype) if half else nullcontext(),
            PlainAttention() if half and kind == "cpu" else nullcontext(),
        ):
            yield

    def _replace_linear(
        self, flow: Dataflow, layers: list[nn.Linear], own: set[Any], int8: bool
    ) -> None:
        names = {layer: activation_of(flow.follower(layer)) for layer in layers}
        activations = {flow.follower(layer): layer for layer in layers if names[layer] != "none"}
        # In 8 bits, the first layer of SigLIP's first MLP makes as much error as all the rest.
        first, quantizers = next(iter(activations.values()), None), dict[Any, Quantizer]()
        for layer in layers:
            (given, _), *again = flow.calls[layer]
            before = activations.get(given.maker)
            fast: Callable[[Tensor], Tensor]
            if int8 and layer is not first:
                quantizer = Quantizer(LOW if before is not None and not again else CENTRED)
                if not again and given.users <= names.keys():  # as for queries, keys and values
                    quantizer = quantizers.setdefault(given, quantizer)
                fast = Int8Linear(layer, self.dtype, names[layer], quantizer)
            else:
                fast = Linear(layer, self.dtype, names[layer])
            _replace(layer, fast, layer in own)
        for activation in activations:
            _replace(activation, _unchanged)

    def _convolution(self, flow: Dataflow, layer: Any) -> Callable[[Tensor], Tensor]:
        after = flow.follower(layer)
        norm = after if _is_plain_batch_norm(after) else None
        if norm is not None:
            rest = nn.Sequential(*norm.children())  # timm keeps the activation inside the norm
            after = None if len(rest) else flow.follower(norm)
        # Rounding the pixels and their layer to bfloat16 doubles the error of BLIP's features.
        exact = layer.in_channels <= 3 and self.dtype == torch.bfloat16
        relu, dtype = activation_of(after) == "relu", torch.float32 if exact else self.dtype
        fast = Convolution(layer, norm, relu).for_inference(self.device, dtype)
        if norm is not None:
            _replace(norm, rest.forward)
        if relu:
            _replace(after, _unchanged)

        def forward(x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, enabled=False) if exact else nullcontext():
                return fast(x.to(dtype, memory_format=torch.channels_last))

        return forward


def _is_plain_convolution(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.padding != "same"


def _is_plain_batch_norm(layer: Any) -> bool:
    known = type(layer).__name__ in ("BatchNorm2d", "BatchNormAct2d")
    return known and isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats


def _unchanged(x: Tensor) -> Tensor:
    return x


def _replace(layer: Any, forward: Callable[[Tensor], Tensor], release: bool = False) -> None:
    """The layer itself stays, since its parent may read its settings."""
    layer.forward = forward
    if release:  # only the shape and the type are still needed
        layer.weight = nn.Parameter(
            layer.weight.new_full((), torch.nan).expand_as(layer.weight), False
        )
