"""The backbone in 8-bit integers, on the oneDNN kernels that ship inside torch.

Weights have a scale for each output channel. Each convolution's output has one scale, from the
largest values seen on a sample of the user's images; the store's identity records those.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.accelerate.convolution import Convolution
from pipeline.encoders.resnet.network import Backbone, Block, Stem

Coding = tuple[float, int]  # a value is scale × (code - zero)
PIXELS: Coding = (4.76 / 255, 114)  # with ImageNet's statistics they lie between -2.12 and 2.64


def weight_bits() -> dict[str, int]:
    """For a new store's spec. Without VNNI, oneDNN's sums of two products overflow 16 bits."""
    return {} if _kernels_hold(8) or not _kernels_hold(7) else {"bits": 7}


@cache
def _kernels_hold(bits: int) -> bool:
    """Whether the private operators are there, and agree with the public ones at the extremes."""
    layer = nn.Conv2d(16, 16, 3, padding=1, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.ones(layer.weight.shape))
    exact = Convolution(layer, None, relu=True)
    x = torch.full((2, 16, 4, 4), 255, dtype=torch.uint8).to(memory_format=torch.channels_last)
    results = []
    try:
        for private in (False, True):
            layers = (_Convolution(exact, (1, 0), 4e4, (9, 0), bits, private) for _ in range(2))
            results.append(torch.stack([next(layers)(x), next(layers)(x, x.clone())]).int())
    except AttributeError, RuntimeError, TypeError:
        return False
    return bool((results[0] - results[1]).abs().max() <= 1)


def _convolutions(network: Backbone) -> list[Convolution]:
    return [module for module in network.modules() if isinstance(module, Convolution)]


def calibrate(network: Backbone, pixels: Tensor) -> tuple[float, ...]:
    """For each convolution, the mean over images of its largest output."""
    peaks: dict[nn.Module, list[Tensor]] = {layer: [] for layer in _convolutions(network)}
    for layer in peaks:
        layer.register_forward_hook(lambda m, _, y: peaks[m].append(y.abs().amax((1, 2, 3))))
    with torch.inference_mode():
        for batch in pixels.split(4):
            network(batch)
    means = (float(torch.cat(seen).float().mean()) for seen in peaks.values())
    return tuple(float(f"{max(mean, 1e-6):.4g}") for mean in means)


class _Convolution(nn.Module):
    def __init__(
        self,
        exact: Convolution,
        given: Coding,
        peak: float,
        added: Coding | None,
        bits: int,
        private: bool,
    ) -> None:
        super().__init__()
        padding, stride, dilation, groups = exact.geometry
        self._geometry, self._given, self._added = (stride, padding, dilation, groups), given, added
        self.output: Coding = (peak / 255, 0) if exact.relu else (peak / 127, 128)
        self._activation = "relu" if exact.relu else "none"
        self._scales = exact.weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
        self._codes = (exact.weight / self._scales[:, None, None, None]).round().to(torch.int8)
        self._zeros, self._bias = torch.zeros(len(self._scales), dtype=torch.long), exact.bias
        self._packed: dict[bool, Tensor] = {}
        self._private = private

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if not self._private:
            return self._in_float(x, shortcut)
        kernels = torch.ops.onednn
        if (alone := len(x) == 1) not in self._packed:
            self._packed[alone] = kernels.qconv_prepack(
                self._codes.contiguous(), self._scales, *self._given, *self._geometry, list(x.shape)
            )
        operands = (x, *self._given, self._packed[alone], self._scales, self._zeros)
        rest = (self._bias, *self._geometry, *self.output, None)
        if shortcut is None or self._added is None:
            return kernels.qconv_pointwise(*operands, *rest, self._activation, [], "")
        return kernels.qconv2d_pointwise.binary(
            *operands, shortcut, *rest, *self._added, "sum", 1.0, "relu", [], ""
        )

    def _in_float(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        """The same arithmetic on public operators, for any processor."""
        weight = self._codes * (self._scales * self._given[0])[:, None, None, None]
        y = functional.conv2d(x.float() - self._given[1], weight, self._bias, *self._geometry)
        if shortcut is not None and self._added is not None:
            y += (shortcut.float() - self._added[1]) * self._added[0]
        # After a ReLU the zero is code 0, so the clamp is that ReLU too.
        return y.div_(self.output[0]).round_().add_(self.output[1]).clamp_(0, 255).to(torch.uint8)


class Int8Backbone(nn.Module):
    """Takes over a float32 backbone's blocks, and replaces their convolutions."""

    def __init__(self, network: Backbone, peaks: Sequence[float], bits: int = 8) -> None:
        super().__init__()
        peak_of = dict(zip(_convolutions(network), peaks, strict=True))

        def convert(layer: nn.Module, given: Coding, added: Coding | None = None) -> _Convolution:
            assert isinstance(layer, Convolution)
            return _Convolution(layer, given, peak_of[layer], added, bits, _kernels_hold(bits))

        assert isinstance(network.stem, Stem)
        self.stem, self.pixels = network.stem, _pixel_coding(network.stem)
        self.first = convert(network.stem.convolution, self.pixels)
        self.blocks, coding = network.blocks, self.first.output
        for block in self.blocks.values():
            assert isinstance(block, Block)
            added = coding
            if isinstance(block.shortcut, Convolution):
                block.shortcut = shortcut = convert(block.shortcut, coding)
                added = shortcut.output
            for position, layer in enumerate(block.body):
                block.body[position] = converted = convert(layer, coding)
                coding = converted.output
            block.last = last = convert(block.last, coding, added)
            coding = last.output
        self.scale = coding[0]

    def forward(self, pixels: Tensor) -> Tensor:
        """(I, size, size, 3) bytes to (I, K, C) float32."""
        x = self.stem.normalized(pixels.permute(0, 3, 1, 2))
        x = x.div_(self.pixels[0]).add_(self.pixels[1] + 0.5).clamp_(0, 255).to(torch.uint8)
        x = _max_pool(self.first(x))
        for block in self.blocks.values():
            x = block(x, None)
        return x.permute(0, 2, 3, 1).flatten(1, 2).float().mul_(self.scale)


def _pixel_coding(stem: Stem) -> Coding:
    ends = stem.normalized(torch.tensor([0, 255]).expand(3, 1, 2))
    low, high = min(0, float(ends.min())), float(ends.max())
    if (round(low, 2), round(high, 2)) == (-2.12, 2.64):
        return PIXELS
    return (high - low) / 255, round(-low * 255 / (high - low))


def _max_pool(x: Tensor) -> Tensor:
    """3×3 with stride 2. Torch's own cannot index a channels-last map of bytes."""
    x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    x = x[:, :-2:2].maximum(x[:, 1:-1:2]).maximum(x[:, 2::2])
    x = x[:, :, :-2:2].maximum(x[:, :, 1:-1:2]).maximum(x[:, :, 2::2])
    return x.permute(0, 3, 1, 2)
