"""A linear layer in 8-bit integers, which needs no calibration.

Weights have a scale for each output. Inputs have one for each token, found as they come: a few
of a ViT's tokens are many times larger than the rest, and would take the whole of a shared range.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.pretrained.linear import ACTIVATIONS

CENTRED, LOW = 128, 20  # the code for zero. GELU and its like go only a little below zero
GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # a 1×1 convolution is oneDNN's fastest integer product


class Int8Linear:
    """For (B, T, C) inputs on a CPU. Every processor gives the same sums."""

    def __init__(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, activation: str, zero: int
    ) -> None:
        self.bias, self.dtype, self.activation, self.zero = bias.to(dtype), dtype, activation, zero
        self.product = _Product(weight, zero, dtype, has_kernel(dtype))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, zero = x.float(), self.zero
        step = torch.maximum(x.amax(-1, True) / (255 - zero), x.amin(-1, True) / -zero)
        scaled = x * step.clamp_min_(1e-30).reciprocal()
        # By way of signed bytes, to which torch converts several times faster.
        signed = (scaled if zero == 128 else scaled.add_(zero - 128)).round_().to(torch.int8)
        y = self.product(signed.view(torch.uint8).bitwise_xor_(128))
        y = ACTIVATIONS[self.activation](torch.addcmul(self.bias, y, step.to(y.dtype), out=y))
        return y if residual is None else y.add_(residual)


class _Product:
    def __init__(self, weight: Tensor, zero: int, dtype: torch.dtype, fast: bool) -> None:
        # Without VNNI, the products of two neighbours are added in 16 bits, which saturate unless
        # the two codes' sum fits in a byte. That costs less accuracy than 7-bit codes would.
        weight = weight.to(torch.float32, copy=True)
        pairs = weight[:, :-1:2] + weight[:, 1::2]
        largest = torch.maximum(weight.abs().amax(1), pairs.abs_().amax(1))
        self.scales = largest.clamp_min_(1e-30) / 127
        self.codes = weight.div_(self.scales[:, None]).round_().to(torch.int8)
        self.zero, self.dtype, self.fast = zero, dtype, fast
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._packed: dict[bool, Tensor] = {}

    def __call__(self, codes: Tensor) -> Tensor:
        if not self.fast:
            sums = functional.linear(codes.float().sub_(self.zero), self.codes.float())
            return sums.mul_(self.scales).to(self.dtype)
        x, kernels = codes[:, None].permute(0, 3, 1, 2), torch.ops.onednn  # (B, C, 1, T)
        if (alone := len(x) == 1) not in self._packed:
            self._packed[alone] = kernels.qconv_prepack(
                self.codes[:, :, None, None], self.scales, 1.0, self.zero, *GEOMETRY, list(x.shape)
            )
        operands = (x, 1.0, self.zero, self._packed[alone], self.scales, self._zeros, None)
        y = kernels.qconv_pointwise(*operands, *GEOMETRY, 1.0, 0, self.dtype, "none", [], "")
        return y.permute(0, 2, 3, 1)[:, 0]


@cache
def has_kernel(dtype: torch.dtype) -> bool:
    """Whether torch's private operators are here, and right on the largest codes too."""
    seeded = torch.Generator().manual_seed(0)
    weight = torch.randint(2, (64, 64), generator=seeded) - 0.5
    weight[:32, 1::2] = 0  # these rows' codes are all ±127 or 0
    codes = torch.randint(250, 256, (2, 17, 64), dtype=torch.uint8, generator=seeded)
    expected = _Product(weight, LOW, torch.float32, fast=False)(codes)
    try:
        found = _Product(weight, LOW, dtype, fast=True)(codes)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(found.float(), expected, rtol=0.01, atol=1)
