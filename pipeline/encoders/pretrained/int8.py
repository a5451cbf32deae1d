"""A linear layer in 8-bit integers, which needs no calibration."""

import torch
from torch import Tensor

from pipeline.encoders.pretrained.linear import ACTIVATIONS
from pipeline.encoders.resnet.int8 import require_support


class Int8Linear:
    """Weights have a scale for each output, and inputs one for each token."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, activation: str) -> None:
        require_support()
        weight = weight.float()
        self.scales = weight.abs().amax(1).clamp_min_(1e-30) / 127
        codes = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(codes, [256, weight.shape[1]])
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.bias, self.dtype, self.activation = bias.to(dtype), dtype, activation

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        step = x.abs().amax(-1, keepdim=True).float().clamp_min_(1e-30) / 127
        codes = (x / step).add_(128.5).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 128, self.weight, self.scales, self.zeros, None,
            1.0, 0, self.dtype, "none", [], "",
        )  # fmt: skip
        y = ACTIVATIONS[self.activation](torch.addcmul(self.bias, y, step.to(self.dtype)))
        return y if residual is None else residual + y
