"""A linear layer in 8-bit integers, which needs no calibration.

Weights have a scale for each output. Inputs have one for each token, found as they come: a few
of a ViT's tokens are many times larger than the rest, and would take the whole of a shared range.
"""

import threading
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.accelerate.linear import ACTIVATIONS
from pipeline.system.devices import has_bf16

CENTRED, LOW = 128, 20  # the code for zero. GELU and its like go only a little below zero
GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # a 1×1 convolution is oneDNN's fastest integer product


class Quantizer:
    """Codes and their step for each token. Layers that read one tensor share one, and its work."""

    def __init__(self, zero: int) -> None:
        self.zero, self.layers, self._held = zero, 0, threading.local()

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        given, result, uses = vars(self._held).pop("last", (None, None, 0))
        if given is not x:
            result, uses = self._quantized(x), 0
        if uses + 1 < self.layers:
            self._held.last = x, result, uses + 1
        return result

    def _quantized(self, given: Tensor) -> tuple[Tensor, Tensor]:
        x, zero = given.float().reshape(1, -1, given.shape[-1]), self.zero
        step = torch.maximum(x.amax(-1, True) / (255 - zero), x.amin(-1, True) / -zero)
        inverse = step.clamp_min_(1e-30).reciprocal()
        scaled = x * inverse if given.dtype == torch.float32 else x.mul_(inverse)
        # Beside 2²³ a float32 has no bits for fractions, so the sum rounds, and its low byte is the
        # code. That takes half as long as torch's rounding and conversion.
        return scaled.add_(2**23 + zero).view(torch.int32).to(torch.uint8), step


class Int8Linear:
    """For a CPU. Every processor gives the same sums."""

    def __init__(
        self, layer: nn.Linear, dtype: torch.dtype, activation: str, quantizer: Quantizer
    ) -> None:
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()
        # The exact GELU takes one pass, and differs from the other by far less than a code's step.
        self.activation = "gelu" if activation == "gelu_tanh" else activation
        self.bias, self.quantizer = bias.to(dtype), quantizer
        self.product = _Product(layer.weight.detach(), quantizer.zero, dtype, has_kernel(dtype))
        quantizer.layers += 1

    def __call__(self, x: Tensor) -> Tensor:
        codes, step = self.quantizer(x)
        y = self.product(codes)
        y = ACTIVATIONS[self.activation](torch.addcmul(self.bias, y, step.to(y.dtype), out=y))
        return y.view(*x.shape[:-1], -1)


class _Product:
    def __init__(self, weight: Tensor, zero: int, dtype: torch.dtype, fast: bool) -> None:
        # Without VNNI, the products of two neighbours are added in 16 bits, which saturate unless
        # the two codes' sum fits in a byte. That costs less accuracy than 7-bit codes would.
        weight = weight.to(torch.float32, copy=True)
        pairs = weight[:, :-1:2] + weight[:, 1::2]
        largest = torch.cat([weight, pairs], 1).abs_().amax(1)
        self.scales = largest.clamp_min_(1e-30) / 127
        self.codes = weight.div_(self.scales[:, None]).round_().to(torch.int8)
        self.zero, self.dtype, self.fast = zero, dtype, fast
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._packed: Tensor | None = None

    def __call__(self, codes: Tensor) -> Tensor:
        if not self.fast:
            with torch.autocast("cpu", enabled=False):
                sums = functional.linear(codes.float().sub_(self.zero), self.codes.float())
            return sums.mul_(self.scales).to(self.dtype)
        x, kernels = codes[:, None].permute(0, 3, 1, 2), torch.ops.onednn  # (1, C, 1, tokens)
        if self._packed is None:
            self._packed = kernels.qconv_prepack(
                self.codes[:, :, None, None], self.scales, 1.0, self.zero, *GEOMETRY, list(x.shape)
            )
        operands = (x, 1.0, self.zero, self._packed, self.scales, self._zeros, None)
        y = kernels.qconv_pointwise(*operands, *GEOMETRY, 1.0, 0, self.dtype, "none", [], "")
        return y.permute(0, 2, 3, 1)[:, 0]


@cache
def has_kernel(dtype: torch.dtype) -> bool:
    """Whether torch's private operators are here, and right on the largest codes too."""
    seeded = torch.Generator().manual_seed(0)
    weight = torch.randint(2, (64, 64), generator=seeded) - 0.5
    weight[:32, 1::2] = 0  # these rows' codes are all ±127 or 0
    codes = torch.randint(250, 256, (1, 34, 64), dtype=torch.uint8, generator=seeded)
    expected = _Product(weight, LOW, torch.float32, fast=False)(codes)
    try:
        found = _Product(weight, LOW, dtype, fast=True)(codes)
    except AttributeError, RuntimeError:
        return False
    return torch.allclose(found.float(), expected, rtol=0.01, atol=1)


def is_native(device: torch.device) -> bool:
    """Elsewhere, as on a Mac, the integers would be multiplied as floats."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_x86 and has_kernel(torch.float32)


def is_faster(device: torch.device) -> bool:
    """With AMX, bfloat16's products are so quick that coding the inputs may cost what it saves."""
    return is_native(device) and not (has_bf16(device) and torch.cpu._is_amx_tile_supported())
