"""A frozen stretch of a torchvision ResNet, with its batch norms folded away."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.encoders.accelerate.convolution import Convolution, scale_and_shift
from pipeline.encoders.interface import library
from pipeline.encoders.resnet.attention import Condition, SelfAttention
from pipeline.encoders.resnet.layout import STEM, Place, places
from pipeline.encoders.spec import IMAGENET_MEAN, IMAGENET_SPREAD, Colour
from pipeline.system.tensors import Tensors


def empty_resnet(architecture: str) -> Any:
    """torchvision's module, with shapes but no values."""
    with library("torchvision") as torchvision, torch.device("meta"):
        return torchvision.models.get_model(architecture)


class Stem(nn.Module):
    def __init__(self, resnet: Any, statistics: tuple[Colour, Colour]) -> None:
        super().__init__()
        self.convolution, self.pool = Convolution(resnet.conv1, resnet.bn1, True), resnet.maxpool
        # No buffer, so that casting the network to half precision does not round them.
        self.statistics = torch.tensor(statistics)[..., None, None] * 255

    def normalized(self, pixels: Tensor) -> Tensor:
        self.statistics = self.statistics.to(pixels.device)
        mean, spread = self.statistics
        return pixels.float().sub_(mean).div_(spread)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.normalized(pixels).to(self.convolution.bias.dtype)
        return self.pool(self.convolution(x))


class Block(nn.Module):
    """One of torchvision's blocks, opened so that self-attention can precede its last norm."""

    last: nn.Module
    scale: Tensor
    shift: Tensor

    def __init__(self, block: Any, attention: SelfAttention | None) -> None:
        super().__init__()
        numbers = "123" if hasattr(block, "conv3") else "12"
        *body, (last, norm) = (
            (getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers
        )
        self.body = nn.Sequential(*(Convolution(*pair, relu=True) for pair in body))
        down = block.downsample
        self.shortcut: nn.Module = Convolution(down[0], down[1], False) if down else nn.Identity()
        self.attention = attention
        if attention is None:
            self.last = Convolution(last, norm, relu=True)
        else:
            scale, shift = scale_and_shift(norm)
            self.register_buffer("scale", scale, persistent=False)
            self.register_buffer("shift", shift, persistent=False)
            self.last = Convolution(last, None, relu=False)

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
        resnet = empty_resnet(architecture)
        resnet.load_state_dict(weights, strict=False, assign=True)  # they end at a cut
        self.stem = Stem(resnet, statistics) if after is None else None
        self.blocks = nn.ModuleDict(
            {
                block_name(place): Block(
                    resnet.get_submodule(f"layer{place[0]}.{place[1] - 1}"), attention.get(place)
                )
                for place in places(architecture)
                if (after or STEM) < place <= last
            }
        )

    def cast_frozen(self, dtype: torch.dtype) -> None:
        """Convert the ResNet once, instead of at every step, and leave trained weights alone."""
        for buffer in self.buffers():
            if buffer.is_floating_point():
                buffer.data = buffer.data.to(dtype)

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        for module in self.modules():
            if isinstance(module, Convolution):
                module.for_inference(device, dtype)
        return self.to(device, dtype).requires_grad_(False)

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
