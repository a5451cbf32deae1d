"""A frozen linear layer with its activation or its residual, on the fastest kernel at hand."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.system.devices import has_bf16
from pipeline.system.tensors import Tensors


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate).mul_(value)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x.mul(1.702).sigmoid_().mul_(x),
    "relu": functional.relu,
    "silu": functional.silu,
    "swiglu": _swiglu,
}
# oneDNN's name and algorithm, for those that it applies while the product is in registers.
FUSED = {"none": ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


def native_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bf16(device) else torch.float32


def operands(weights: Tensors, name: str) -> tuple[Tensor, Tensor]:
    """A layer's weight and bias, with any scale of its outputs folded in."""
    weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    if (scale := weights.get(f"{name}.scale")) is not None:
        return weight * scale[:, None], bias * scale
    return weight, bias


class Linear:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        device: torch.device,
        dtype: torch.dtype,
        activation: str = "none",
    ) -> None:
        self.dtype, self.activation = dtype, activation
        self.weight, self.bias = weight.to(device, dtype), bias.to(device, dtype)
        self.packed = device.type == "cpu" and can_pack(dtype)
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 256)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(x Wᵀ + b) + residual`, in the residual's precision if there is one."""
        x, activation = x.to(self.dtype), self.activation
        if not self.packed:
            y = functional.linear(x, self.weight, self.bias)
        elif residual is not None and residual.dtype == self.dtype and activation == "none":
            kernel = torch.ops.mkldnn._linear_pointwise.binary
            return kernel(x, residual, self.weight, self.bias, "add")
        else:
            name, algorithm = FUSED.get(activation, FUSED["none"])
            y = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, name, [], algorithm)
            activation = "none" if activation in FUSED else activation
        y = ACTIVATIONS[activation](y)
        return y if residual is None else residual + y


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators work here. They are private to torch, and need the right CPU."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":  # it has no packed kernel for less
        return False
    x, bias = torch.ones(2, 4, dtype=dtype), torch.ones(4, dtype=dtype)
    try:
        kernel = torch.ops.mkldnn._linear_pointwise
        weight = torch.ops.mkldnn._reorder_linear_weight(torch.ones(4, 4, dtype=dtype), 256)
        y = kernel.binary(x, kernel(x, weight, bias, "gelu", [], "tanh"), weight, bias, "add")
    except (AttributeError, RuntimeError):
        return False
    return bool((y - 10).abs().max() < 0.1)
