"""From pixels to the features that a store holds."""

from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.accelerate.int8 import is_faster, is_native
from pipeline.encoders.defaults import BLIP, SIGLIP
from pipeline.encoders.pretrained import adapter_of, blank_picture
from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.encoders.resnet.int8 import Int8Backbone
from pipeline.encoders.resnet.layout import output_shape, parse_blocks
from pipeline.encoders.resnet.network import Backbone, block_name
from pipeline.encoders.resnet.weights import ATTENTION
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.system.console import doing, say
from pipeline.system.devices import DTYPES, has_bf16
from pipeline.system.tensors import Tensors, under

# Backbones and widths on whose int8 features models were measured to be as accurate.
SOUND_IN_INT8 = {(SIGLIP, 768), (BLIP, 768)}


def auto_precision(device: torch.device, spec: Extraction) -> str:
    if (spec.backbone, spec.channels) in SOUND_IN_INT8 and is_faster(device):
        return "int8"
    return _floating(device)


def native_precision(spec: Extraction, device: torch.device) -> str:
    """The spec's, if the device has it. Emulated, it would be many times slower."""
    emulated = {"fp16": device.type == "cpu", "bf16": not has_bf16(device)}
    # A ResNet's int8 is calibrated, and so gives other features than any floating point does.
    emulated["int8"] = not (spec.is_cut or is_native(device))
    return _floating(device) if emulated.get(spec.precision) else spec.precision


def _floating(device: torch.device) -> str:
    # float16 has three more bits than bfloat16. `Encoder` leaves it if it overflows.
    return "fp16" if device.type == "cuda" else "bf16" if has_bf16(device) else "fp32"


class Encoder:
    """The network that a spec describes. Threads may share one."""

    @doing("Preparing the encoder")
    def __init__(self, spec: Extraction, weights: Tensors, device: torch.device) -> None:
        self.spec, self.precision = spec, native_precision(spec, device)
        # A ResNet's kernels of int8 are the CPU's, wherever the model runs.
        self.device = torch.device("cpu") if self.precision == "int8" else device
        self.network = _network(spec, weights, self.device, self.precision)
        self._weights = weights if self.precision == "fp16" else None  # in case that overflows

    def __call__(self, pixels: NDArray) -> Tensor:
        """(I, size, size, 3) bytes to (I, K, C), on the device."""
        weights = self._weights
        with torch.inference_mode():
            features = self.network(torch.tensor(pixels, device=self.device))
        if weights is None or features.isfinite().all():
            return features
        # Networks that were trained in bfloat16 may hold values past float16's 65,504.
        self.precision = "bf16" if has_bf16(self.device) else "fp32"
        say(f"The encoder's values do not fit fp16, so it goes on in {self.precision}.")
        self.network = _network(self.spec, weights, self.device, self.precision)
        self._weights = None
        return self(pixels)


def _network(
    spec: Extraction, weights: Tensors, device: torch.device, precision: str
) -> Callable[[Tensor], Tensor]:
    if not spec.is_cut:
        return _image_tower(spec, weights, device, precision)
    network = resnet(spec, weights)
    # The fused kernels' ReLU turns NaN into 0, so bad weights are sought before fusing.
    if not all(t.sum().isfinite() for t in (*network.buffers(), *network.parameters())):
        raise PipelineError(
            "The backbone's weights give features that are not finite. Use other --weights."
        )
    if spec.calibration is None:
        return network.for_inference(device, DTYPES[precision])
    return Int8Backbone(network, spec.calibration, **spec.config)


def _image_tower(
    spec: Extraction, weights: Tensors, device: torch.device, precision: str
) -> Callable[[Tensor], Tensor]:
    example = (blank_picture(spec.size),)
    tower = Accelerated(*adapter_of(spec, weights).image_tower(), example, device, precision)
    mean, spread = torch.tensor([spec.mean, spec.spread], device=device) * 255

    def features(pixels: Tensor) -> Tensor:
        return tower(pixels.float().sub_(mean).div_(spread).permute(0, 3, 1, 2)).rows().float()

    return features


def resnet(spec: Extraction, weights: Tensors) -> Backbone:
    """In float32, from the pixels to the cut."""
    attention = {}
    for place in parse_blocks(spec.attention, spec.backbone) if spec.attention else ():
        layer = SelfAttention(output_shape(spec.backbone, place[0], spec.size)[1])
        layer.load_state_dict(under(f"{ATTENTION}{block_name(place)}.", weights))
        attention[place] = layer
    return Backbone(spec.backbone, weights, None, spec.cut, attention, (spec.mean, spec.spread))
