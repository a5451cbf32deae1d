"""From pixels to the features that a store holds."""

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.encoders.resnet.int8 import Int8Backbone
from pipeline.encoders.resnet.layout import output_shape, parse_blocks
from pipeline.encoders.resnet.network import Backbone, block_name
from pipeline.encoders.resnet.weights import ATTENTION
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.system.devices import DTYPES
from pipeline.system.tensors import Tensors, under


class Encoder:
    """The network that an `Extraction` describes. Threads may share one."""

    def __init__(self, spec: Extraction, weights: Tensors, device: torch.device) -> None:
        architecture, attention = spec.backbone, {}
        if spec.attention:
            for place in parse_blocks(spec.attention, architecture):
                layer = SelfAttention(output_shape(architecture, place[0], spec.size)[1])
                layer.load_state_dict(under(f"{ATTENTION}{block_name(place)}.", weights))
                attention[place] = layer
        self.spec, self.device = spec, device
        network = Backbone(architecture, weights, None, spec.cut, attention)
        # The fused kernels' ReLU turns NaN into 0, so bad weights are sought before fusing.
        with torch.no_grad():
            if not network(torch.zeros(1, 32, 32, 3, dtype=torch.uint8)).isfinite().all():
                raise PipelineError(
                    "The backbone's weights give features that are not finite. Use other --weights."
                )
        self.network: nn.Module
        if spec.calibration is None:
            self.network = network.for_inference(device, DTYPES[spec.precision])
        else:  # its kernels are the CPU's, wherever the model runs
            self.device = torch.device("cpu")
            self.network = Int8Backbone(network, spec.calibration)

    def __call__(self, pixels: NDArray) -> Tensor:
        """(I, size, size, 3) bytes to (I, K, C), on the device."""
        with torch.inference_mode():
            return self.network(torch.from_numpy(pixels).to(self.device))
