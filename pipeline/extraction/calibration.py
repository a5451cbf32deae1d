"""Choosing int8's scales on the user's own images."""

import random
from contextlib import suppress

import numpy as np
import torch

from pipeline.encoders.images import BadImageError, pixels_of, read_image
from pipeline.encoders.resnet.int8 import calibrate, require_support
from pipeline.encoders.resnet.network import Backbone
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.extraction.scan import Listing
from pipeline.system.console import say
from pipeline.system.tensors import Tensors

SAMPLE = 32


def calibration_for(found: Listing, identity: Extraction, weights: Tensors) -> tuple[float, ...]:
    require_support()
    paths, pixels = list(found.files.values()), []
    random.Random(0).shuffle(paths)
    for path in paths:
        with suppress(BadImageError):  # extraction reports it
            pixels.append(pixels_of(read_image(path), identity))
        if len(pixels) == SAMPLE:
            break
    if not pixels:
        raise PipelineError(f"No image under {found.folder} can be decoded to calibrate int8 on.")
    say(f"Calibrating int8 on {len(pixels)} of the images.")
    network = Backbone(identity.backbone, weights, None, identity.cut, {})
    return calibrate(network, torch.from_numpy(np.stack(pixels)))
