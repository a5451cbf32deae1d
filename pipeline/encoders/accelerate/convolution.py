"""A frozen convolution with its batch norm, shortcut and ReLU, on the fastest kernel at hand."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """All that a frozen batch norm does to each channel."""
    weight, bias = (norm.weight.detach(), norm.bias.detach()) if norm.affine else (1, 0)
    scale = weight / (norm.running_var + norm.eps).sqrt()
    return scale, bias - norm.running_mean * scale


class Convolution(nn.Module):
    """It has buffers only, so nothing in it can train."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Conv2d, norm: nn.Module | None, relu: bool) -> None:
        super().__init__()
        weight = layer.weight.detach()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        if norm is not None:
            scale, shift = scale_and_shift(norm)
            weight, bias = weight * scale[:, None, None, None], bias * scale + shift
        padding = (0, 0) if layer.padding == "valid" else layer.padding
        self.geometry: tuple[Any, ...] = (padding, layer.stride, layer.dilation, layer.groups)
        self.relu, self.fused = relu, False
        self._packed: dict[bool, Tensor] = {}
        self.register_buffer("weight", weight.to(memory_format=torch.channels_last), False)
        self.register_buffer("bias", bias, False)

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Convolution:
        self.fused = device.type == "cpu" and _fusable(dtype)
        return self.to(device, dtype)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.fused:
            # oneDNN's fused kernels, which `torch.compile` would call, without waiting for it.
            # They want the weights laid out for the input's shape, or reorder them at every call.
            if (alone := len(x) == 1) not in self._packed:
                reorder = torch.ops.mkldnn._reorder_convolution_weight
                self._packed[alone] = reorder(self.weight, *self.geometry, list(x.shape))
            operands = (x, self._packed[alone], self.bias, *self.geometry)
            if shortcut is None:
                activation = "relu" if self.relu else "none"
                return torch.ops.mkldnn._convolution_pointwise(*operands, activation, [], "")
            # Overwrites the shortcut, which nothing reads after its block.
            return torch.ops.mkldnn._convolution_pointwise_.binary(
                shortcut, *operands, "add", 1.0, "relu", [], ""
            )
        padding, stride, dilation, groups = self.geometry
        y = functional.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        y = y if shortcut is None else y.add_(shortcut)
        return y.relu_() if self.relu else y


@cache
def _fusable(dtype: torch.dtype) -> bool:
    """The fused operators are private, so any release may drop or change them. Try them once."""
    with torch.random.fork_rng([]):
        layer = Convolution(nn.Conv2d(16, 16, 3, padding=1), None, relu=True)
        x, shortcut = torch.randn(2, 2, 4, 4, 16).permute(0, 1, 4, 2, 3)
    try:
        if dtype == torch.float16 or torch.ops.mkldnn._is_mkldnn_acl_supported():
            return False
        with torch.inference_mode():
            public = torch.stack([layer(x), layer(x, shortcut)])
        layer.to(dtype).fused = True
        with torch.inference_mode():
            x, shortcut = x.to(dtype), shortcut.to(dtype)
            private = torch.stack([layer(x), layer(x, shortcut)])
        return bool((private - public).norm() < 0.02 * public.norm())
    except AttributeError, RuntimeError, TypeError:
        return False
