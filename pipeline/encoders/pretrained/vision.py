"""A pretrained vision transformer: from pixels to its last hidden state."""

import torch
from torch import Tensor

from pipeline.encoders.pretrained.linear import Linear, native_dtype, operands
from pipeline.encoders.pretrained.source import Config
from pipeline.encoders.pretrained.transformer import Parts, Transformer
from pipeline.system.devices import DTYPES
from pipeline.system.tensors import Tensors


class VisionTower:
    """Threads may share one. In int8 it runs on the CPU, whatever the device."""

    def __init__(
        self, config: Config, weights: Tensors, device: torch.device, precision: str
    ) -> None:
        int8 = precision == "int8"
        self.device = device = torch.device("cpu") if int8 else device
        self.dtype = dtype = native_dtype(device) if int8 else DTYPES[precision]
        self.patch, self.side = config["patch"], config["size"] // config["patch"]
        # The patches' layer takes byte / 128 - 1, which half precision holds exactly.
        weight, bias = (tensor.float() for tensor in operands(weights, "patches"))
        mean, spread = (torch.tensor(config[k]).repeat(self.patch**2) for k in ("mean", "spread"))
        bias = bias + weight @ ((128 / 255 - mean) / spread)
        self.patches = Linear(weight * (128 / 255 / spread), torch.zeros_like(bias), device, dtype)
        self.positions = (weights["positions"] + bias).to(device, dtype)
        self.extra = weights.get("extra", self.positions[:0]).to(device, dtype)
        self.transformer = Transformer(Parts(weights, config["vision"], device, dtype, int8))

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """(I, size, size, 3) bytes to (I, K, C): the patches row by row, then the extra rows."""
        images, side, patch = len(pixels), self.side, self.patch
        x = pixels.to(self.device)[:, : side * patch, : side * patch]
        x = x.reshape(images, side, patch, side, patch * 3).transpose(2, 3)
        x = x.reshape(images, side * side, -1).to(self.dtype).sub_(128).div_(128)
        x = self.patches(x).add_(self.positions)
        return self.transformer(torch.cat([x, self.extra.expand(images, -1, -1)], 1))
