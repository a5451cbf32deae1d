"""A ResNet's weights under torchvision's names: from the hub, from a file, or random."""

import math
from functools import cache
from pathlib import Path

import torch

from pipeline.encoders.checkpoint import WEIGHTS, Checkpoint, is_checkpoint
from pipeline.encoders.resnet.layout import DEPTHS, STEM, Place, default_source
from pipeline.encoders.resnet.network import empty_resnet
from pipeline.encoders.resnet.published import check_network
from pipeline.errors import PipelineError
from pipeline.system.tensors import Tensors, load_tensors, under

ATTENTION = "attention."  # prefix of tuned self-attention weights kept beside the ResNet's
OTHERWISE = "have torchvision's names, or lie in a folder with the config.json of their model"
CONVERT = (
    "Pickled weights (.pth, .pt, .bin) can run code, so they are never loaded. If you trust the "
    "file, convert it: safetensors.torch.save_file(torch.load(FILE), 'weights.safetensors')."
)


def load_weights(architecture: str, source: str, stage: int = 4) -> Tensors:
    """All four stages' weights, checked against the architecture as far as `stage` is run."""
    if source == "random":
        return _random(architecture)
    check_network(architecture, source, stage)
    if (path := Path(source).expanduser()).is_file():
        loaded = load_tensors(path, CONVERT)[0]
    elif is_checkpoint(source):
        loaded = Checkpoint(source).tensors(WEIGHTS)
    else:
        raise PipelineError(
            f"There is no weights file '{source}'. --weights takes a checkpoint's folder, a "
            f"Hugging Face name such as {default_source(architecture)}, a ResNet's safetensors "
            "file, or 'random'."
        )
    weights = _needed(_unwrapped(loaded))
    if _shapes(weights) != _expected(architecture):
        fits = [other for other in DEPTHS if _shapes(weights) == _expected(other)]
        raise PipelineError(
            f"The weights '{source}' do not fit {architecture}. "
            + (f"Add --backbone {fits[0]}." if fits else f"They must {OTHERWISE}.")
        )
    return {name: value.to(torch.float32, copy=True) for name, value in weights.items()}


def through(weights: Tensors, last: Place) -> Tensors:
    """The weights up to and including one block."""

    def place(name: str) -> Place:
        if not name.startswith("layer"):
            return STEM
        layer, block = name.split(".")[:2]
        return int(layer.removeprefix("layer")), int(block) + 1

    return {name: value for name, value in weights.items() if place(name) <= last}


def _unwrapped(weights: Tensors) -> Tensors:
    """The one ResNet inside a larger model, such as DataParallel's `module.` or a detector."""
    sign = "layer4.0.conv1.weight"
    prefixes = [name.removesuffix(sign) for name in weights if name.endswith(sign)]
    return under(prefixes[0], weights) if len(prefixes) == 1 else weights


def _needed(weights: Tensors) -> Tensors:
    return {
        name: value
        for name, value in weights.items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in weights.items()}


@cache
def _expected(architecture: str) -> dict[str, tuple[int, ...]]:
    return _shapes(_needed(empty_resnet(architecture).state_dict()))


def _random(architecture: str) -> Tensors:
    """The same weights every time, for timing and tests."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in _expected(architecture).items():
        if len(shape) == 4:
            weights[name] = (
                torch.randn(shape, generator=generator) * (2 / math.prod(shape[1:])) ** 0.5
            )
        elif name.endswith(("weight", "running_var")):
            # Damped branches keep 50 residual sums inside float16's range.
            weights[name] = torch.full(shape, 0.3 if name.endswith("bn2.weight") else 1.0)
        else:
            weights[name] = torch.zeros(shape)
    return weights
