"""A frozen stretch of a torchvision ResNet, with its batch norms folded away."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.resnet.attention import Condition, SelfAttention
from pipeline.encoders.resnet.layout import STEM, Layer, Place, layers, places
from pipeline.encoders.spec import IMAGENET_MEAN, IMAGENET_SPREAD, Colour
from pipeline.system.tensors import Tensors


class Convolution(nn.Module):
    """Convolution, batch norm, an optional shortcut and ReLU. Buffers only: nothing can train."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor, relu: bool = True) -> None:
        super().__init__()
        padding, stride = (layer.shape[-1] // 2,) * 2, (layer.stride,) * 2
        self.geometry: tuple[Any, ...] = (padding, stride, (1, 1), layer.groups)
        self.relu = relu
        self.fused = False
        self._packed: dict[bool, Tensor] = {}
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)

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


def _batch_norm(weights: Tensors, name: str) -> tuple[Tensor, Tensor]:
    """A frozen batch norm is a scale and a shift per channel."""
    scale = weights[f"{name}.weight"] / (weights[f"{name}.running_var"] + 1e-5).sqrt()
    return scale, weights[f"{name}.bias"] - weights[f"{name}.running_mean"] * scale


def _folded(layer: Layer, weights: Tensors, relu: bool) -> Convolution:
    scale, shift = _batch_norm(weights, layer.norm)
    weight = weights[f"{layer.name}.weight"] * scale[:, None, None, None]
    return Convolution(layer, weight, shift, relu)


class Stem(nn.Module):
    def __init__(self, layer: Layer, weights: Tensors, statistics: tuple[Colour, Colour]) -> None:
        super().__init__()
        self.convolution = _folded(layer, weights, relu=True)
        # No buffer, so that casting the network to half precision does not round them.
        self.statistics = torch.tensor(statistics)[..., None, None] * 255

    def normalized(self, pixels: Tensor) -> Tensor:
        self.statistics = self.statistics.to(pixels.device)
        mean, spread = self.statistics
        return pixels.float().sub_(mean).div_(spread)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.normalized(pixels).to(self.convolution.bias.dtype)
        return functional.max_pool2d(self.convolution(x), 3, 2, 1)


class Block(nn.Module):
    """A basic or bottleneck block. Self-attention sits before its last batch norm."""

    last: nn.Module
    scale: Tensor
    shift: Tensor

    def __init__(
        self, architecture: str, weights: Tensors, place: Place, attention: SelfAttention | None
    ) -> None:
        super().__init__()
        (*body, last), down = layers(architecture, place)
        self.body = nn.Sequential(*(_folded(layer, weights, relu=True) for layer in body))
        self.shortcut: nn.Module = _folded(down, weights, relu=False) if down else nn.Identity()
        self.attention = attention
        if attention is None:
            self.last = _folded(last, weights, relu=True)
        else:
            scale, shift = _batch_norm(weights, last.norm)
            self.register_buffer("scale", scale, persistent=False)
            self.register_buffer("shift", shift, persistent=False)
            raw = weights[f"{last.name}.weight"]
            self.last = Convolution(last, raw, torch.zeros_like(shift), relu=False)

    def forward(self, x: Tensor, condition: Condition | None) -> Tensor:
        if self.attention is None:
            return self.last(self.body(x), self.shortcut(x))
        maps = self.last(self.body(x)).permute(0, 2, 3, 1)  # (I, side, side, C), with no copy
        y = self.attention(maps.flatten(1, 2), condition).unflatten(1, maps.shape[1:3])
        shortcut = self.shortcut(x).permute(0, 2, 3, 1)
        shortcut = shortcut if condition is None else condition.spread(shortcut)
        y = torch.addcmul(shortcut + self.shift, y, self.scale)
        return y.relu_().permute(0, 3, 1, 2)


class Backbone(nn.Module):
    """The blocks after `after` (from the pixels when it is None), through `last`.

    Extraction runs the stretch before the cut, and fine-tuning the stretch after it.
    """

    def __init__(
        self,
        architecture: str,
        weights: Tensors,
        after: Place | None,
        last: Place,
        attention: Mapping[Place, SelfAttention],
        statistics: tuple[Colour, Colour] = (IMAGENET_MEAN, IMAGENET_SPREAD),
    ) -> None:
        super().__init__()
        (first,), _ = layers(architecture, STEM)
        self.stem = Stem(first, weights, statistics) if after is None else None
        self.blocks = nn.ModuleDict(
            {
                block_name(place): Block(architecture, weights, place, attention.get(place))
                for place in places(architecture)
                if (after or STEM) < place <= last
            }
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def cast_frozen(self, dtype: torch.dtype) -> None:
        """Convert the ResNet once, instead of at every step, and leave trained weights alone."""
        for buffer in self.buffers():
            if buffer.is_floating_point():
                buffer.data = buffer.data.to(dtype)

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> "Backbone":
        self.to(device, dtype).requires_grad_(False)
        if device.type == "cpu" and _fusable(dtype):
            for module in self.modules():
                if isinstance(module, Convolution):
                    module.fused = True
        return self

    def forward(self, x: Tensor, condition: Condition | None = None) -> Tensor:
        """(I, side, side, 3) pixels or (I, side, side, C) maps, to (I or B, K, C)."""
        x = x.permute(0, 3, 1, 2)  # channels-last in memory
        if self.stem is not None:
            x = self.stem(x)
        for block in self.blocks.values():
            x = block(x, condition)
            if condition is not None and block.attention is not None:
                condition = replace(condition, owner=None)
        return x.permute(0, 2, 3, 1).flatten(1, 2)


def block_name(place: Place) -> str:
    return f"{place[0]}:{place[1]}"


@cache
def _fusable(dtype: torch.dtype) -> bool:
    """The fused operators are private, so any release may drop or change them. Try them once."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shape, last = (16, 16, 3, 3), torch.channels_last
    layer = Convolution(Layer("", "", shape), random(shape).to(memory_format=last), random(16))
    x, shortcut = (random(2, 16, 4, 4).to(memory_format=last) for _ in range(2))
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
    except (AttributeError, RuntimeError, TypeError):
        return False
