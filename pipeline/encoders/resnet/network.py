"""A frozen stretch of a torchvision ResNet, with its batch norms folded away."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.resnet.attention import Condition, SelfAttention
from pipeline.encoders.resnet.layout import STEM, Place, places
from pipeline.encoders.resnet.weights import skeleton
from pipeline.system.tensors import Tensors

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Convolution(nn.Module):
    """Convolution, batch norm, an optional shortcut and ReLU. Buffers only: nothing can train."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Conv2d, weight: Tensor, bias: Tensor, relu: bool = True) -> None:
        super().__init__()
        self.geometry: tuple[Any, ...] = (layer.padding, layer.stride, (1, 1), layer.groups)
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


def _folded(net: nn.Module, weights: Tensors, name: str, norm: str, relu: bool) -> Convolution:
    scale, shift = _batch_norm(weights, norm)
    weight = weights[f"{name}.weight"] * scale[:, None, None, None]
    return Convolution(_layer(net, name), weight, shift, relu)


def _layer(net: nn.Module, name: str) -> nn.Conv2d:
    layer = net.get_submodule(name)
    assert isinstance(layer, nn.Conv2d)
    return layer


class Stem(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, weights: Tensors) -> None:
        super().__init__()
        self.convolution = _folded(net, weights, "conv1", "bn1", relu=True)
        # Integers, so that casting the network to half precision does not round them.
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            thousandths = (torch.tensor(values) * 1000).round().int()
            self.register_buffer(name, thousandths[:, None, None], persistent=False)

    def normalized(self, pixels: Tensor) -> Tensor:
        return pixels.float().sub_(self.mean * 0.255).div_(self.std * 0.255)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.normalized(pixels).to(self.convolution.bias.dtype)
        return functional.max_pool2d(self.convolution(x), 3, 2, 1)


class Block(nn.Module):
    """A basic or bottleneck block. Self-attention sits before its last batch norm."""

    last: nn.Module
    scale: Tensor
    shift: Tensor

    def __init__(
        self, net: nn.Module, weights: Tensors, place: Place, attention: SelfAttention | None
    ) -> None:
        super().__init__()
        name = f"layer{place[0]}.{place[1] - 1}"
        count = 3 if f"{name}.conv3.weight" in weights else 2
        pairs = [(f"{name}.conv{n}", f"{name}.bn{n}") for n in range(1, count + 1)]
        self.body = nn.Sequential(*(_folded(net, weights, *pair, True) for pair in pairs[:-1]))
        self.shortcut: nn.Module = nn.Identity()
        if f"{name}.downsample.0.weight" in weights:
            down = f"{name}.downsample"
            self.shortcut = _folded(net, weights, f"{down}.0", f"{down}.1", relu=False)
        self.attention = attention
        last, norm = pairs[-1]
        if attention is None:
            self.last = _folded(net, weights, last, norm, relu=True)
        else:
            scale, shift = _batch_norm(weights, norm)
            self.register_buffer("scale", scale, persistent=False)
            self.register_buffer("shift", shift, persistent=False)
            raw = weights[f"{last}.weight"]
            self.last = Convolution(_layer(net, last), raw, torch.zeros_like(shift), relu=False)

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
    ) -> None:
        super().__init__()
        net = skeleton(architecture)
        self.stem = Stem(net, weights) if after is None else None
        self.blocks = nn.ModuleDict(
            {
                block_name(place): Block(net, weights, place, attention.get(place))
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


def _fusable(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or torch.ops.mkldnn._is_mkldnn_acl_supported():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
