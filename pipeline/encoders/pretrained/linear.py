"""A frozen linear layer with its activation or its residual, on the fastest kernel at hand."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.system.devices import has_bf16
from pipeline.system.tensors import Tensors

ROOT = (8 / math.pi) ** 0.5


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate).mul_(value)


def _gelu_tanh(x: Tensor) -> Tensor:
    if x.device.type != "cpu":
        return functional.gelu(x, approximate="tanh")
    if x.dtype != torch.float32:  # the exact form is four times faster, and within its rounding
        return functional.gelu(x)
    # (1 + tanh(u)) / 2 = sigmoid(2u), which takes a CPU less than half as long.
    return (x * x).mul_(0.044715 * ROOT).add_(ROOT).mul_(x).sigmoid_().mul_(x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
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
        packed: bool | None = None,
    ) -> None:
        self.dtype, self.activation = dtype, activation
        self.weight, self.bias = weight.to(device, dtype), bias.to(device, dtype)
        self.packed = (device.type == "cpu" and can_pack(dtype)) if packed is None else packed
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
    # Without AVX-512, oneDNN's layer is slower than torch's own, and its activations far slower.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and kernels_agree(dtype)


def kernels_agree(dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators, which are private to torch, give what the public ones do."""
    cpu, seeded = torch.device("cpu"), torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 17, 64, generator=seeded), torch.randn(64, 64, generator=seeded) / 8
    try:
        for activation in FUSED:
            expected = Linear(weight, x[0, 0], cpu, torch.float32, activation, packed=False)(x, x)
            found = Linear(weight, x[0, 0], cpu, dtype, activation, packed=True)(x, x.to(dtype))
            if not (found - expected).norm() < 0.02 * expected.norm():
                return False
    except (AttributeError, RuntimeError):
        return False
    return True
