"""The backbone in 8-bit integers, on the oneDNN kernels that ship inside torch.

Weights have a scale for each output channel. Each convolution's output has one scale, from the
largest values seen on a sample of the user's images; the store's identity records those.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.resnet.network import Backbone, Block, Convolution, Stem
from pipeline.errors import PipelineError

# A value is scale × (code - zero). Normalised pixels lie between -2.12 and 2.64.
Coding = tuple[float, int]
PIXELS: Coding = (4.76 / 255, 114)


def require_support() -> None:
    # Without VNNI, oneDNN's products saturate in 16 bits, and the features would be wrong.
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        raise PipelineError(
            "int8 features need an x86 processor with AVX-512 VNNI, which this machine lacks. Use "
            "one that has it, or extract into a new store without --precision int8."
        )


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
        self, exact: Convolution, given: Coding, peak: float, added: Coding | None
    ) -> None:
        super().__init__()
        padding, stride, dilation, groups = exact.geometry
        self._geometry, self._given, self._added = (stride, padding, dilation, groups), given, added
        self.output: Coding = (peak / 255, 0) if exact.relu else (peak / 127, 128)
        self._activation = "relu" if exact.relu else "none"
        self._scales = exact.weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / 127
        self._codes = (exact.weight / self._scales[:, None, None, None]).round().to(torch.int8)
        self._zeros, self._bias = torch.zeros(len(self._scales), dtype=torch.long), exact.bias
        self._packed: dict[bool, Tensor] = {}

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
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


class Int8Backbone(nn.Module):
    """Takes over a float32 backbone's blocks, and replaces their convolutions."""

    def __init__(self, network: Backbone, peaks: Sequence[float]) -> None:
        super().__init__()
        require_support()
        peak_of = dict(zip(_convolutions(network), peaks, strict=True))

        def convert(layer: nn.Module, given: Coding, added: Coding | None = None) -> _Convolution:
            assert isinstance(layer, Convolution)
            return _Convolution(layer, given, peak_of[layer], added)

        assert isinstance(network.stem, Stem)
        self.stem, self.first = network.stem, convert(network.stem.convolution, PIXELS)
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
        x = x.div_(PIXELS[0]).add_(PIXELS[1] + 0.5).clamp_(0, 255).to(torch.uint8)
        x = _max_pool(self.first(x))
        for block in self.blocks.values():
            x = block(x, None)
        return x.permute(0, 2, 3, 1).flatten(1, 2).float().mul_(self.scale)


def _max_pool(x: Tensor) -> Tensor:
    """3×3 with stride 2. Torch's own cannot index a channels-last map of bytes."""
    x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    x = x[:, :-2:2].maximum(x[:, 1:-1:2]).maximum(x[:, 2::2])
    x = x[:, :, :-2:2].maximum(x[:, :, 1:-1:2]).maximum(x[:, :, 2::2])
    return x.permute(0, 3, 1, 2)
