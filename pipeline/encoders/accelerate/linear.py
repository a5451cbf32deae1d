"""A frozen linear layer with its activation, on the fastest kernel at hand."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

ROOT = (8 / math.pi) ** 0.5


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
}
# oneDNN's name and algorithm, for those that it applies while the product is in registers.
FUSED = {"none": ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


def activation_of(module: nn.Module | None) -> str:
    """Which of ACTIVATIONS a module computes. Each library has classes of its own for them."""
    if module is None or any(True for _ in module.parameters()):
        return "none"
    x = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-1e4, 1e4])])
    try:
        y = module(x.clone())
        same = (
            name
            for name, f in ACTIVATIONS.items()
            if y.shape == x.shape and f(x).allclose(y, atol=1e-5)
        )
        return next(same, "none")
    except Exception:  # it needs maps, or more arguments
        return "none"


def linear_layer(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """torch's own, in float32."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    state = {"weight": weight} | ({} if bias is None else {"bias": bias})
    layer.load_state_dict(
        {name: part.detach().float() for name, part in state.items()}, assign=True
    )
    return layer


class Linear:
    def __init__(
        self, layer: nn.Linear, dtype: torch.dtype, activation: str, packed: bool | None = None
    ) -> None:
        self.dtype, self.activation = dtype, activation
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        on_cpu = self.weight.device.type == "cpu"
        self.packed = (on_cpu and can_pack(dtype)) if packed is None else packed
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 256)

    def __call__(self, x: Tensor) -> Tensor:
        x, activation = x.to(self.dtype), self.activation
        if not self.packed or x.ndim < 2:
            return ACTIVATIONS[activation](functional.linear(x, self.weight.to_dense(), self.bias))
        name, algorithm = FUSED.get(activation, FUSED["none"])
        y = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, name, [], algorithm)
        return y if activation in FUSED else ACTIVATIONS[activation](y)


@cache
def can_pack(dtype: torch.dtype) -> bool:
    # Without AVX-512, oneDNN's layer is slower than torch's own, and its activations far slower.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and kernels_agree(dtype)


def kernels_agree(dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators, which are private to torch, give what the public ones do."""
    with torch.random.fork_rng([]):
        layer, x = nn.Linear(64, 64), torch.randn(2, 17, 64)
    try:
        for activation in FUSED:
            expected = Linear(layer, torch.float32, activation, packed=False)(x)
            found = Linear(layer, dtype, activation, packed=True)(x)
            if not (found - expected).norm() < 0.02 * expected.norm():
                return False
    except AttributeError, RuntimeError:
        return False
    return True
