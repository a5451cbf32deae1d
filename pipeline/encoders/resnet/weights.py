"""A ResNet's weights under torchvision's names: from the hub, from a file, or random."""

import math
from pathlib import Path

import torch
from torch import nn

from pipeline.encoders.resnet.layout import DEPTHS, STEM, Place
from pipeline.errors import PipelineError
from pipeline.system.hub import fetch
from pipeline.system.tensors import Tensors, load_tensors, under

ATTENTION = "attention."  # prefix of tuned self-attention weights kept beside the ResNet's
CONVERT = (
    "Pickled weights (.pth, .pt, .bin) can run code, so they are never loaded. If you trust the "
    "file, convert it: safetensors.torch.save_file(torch.load(FILE), 'weights.safetensors')."
)


def default_source(architecture: str) -> str:
    return f"timm/{architecture}.tv_in1k"


def skeleton(architecture: str) -> nn.Module:
    """torchvision's network with no memory behind its weights."""
    import torchvision  # takes a second, which training on a finished store need not pay

    with torch.device("meta"):
        return torchvision.models.get_model(architecture)


def load_weights(architecture: str, source: str) -> Tensors:
    """All four stages' weights, checked against the architecture."""
    if source == "random":
        return _random(architecture)
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    elif not path.exists():
        if source.count("/") != 1 or path.suffix in (".safetensors", ".pth", ".pt", ".bin"):
            raise PipelineError(
                f"There is no weights file '{source}'. --weights takes a safetensors file, "
                f"a Hugging Face name such as {default_source(architecture)}, or 'random'."
            )
        path = fetch(source, "model.safetensors", "pass a safetensors file as --weights FILE")
    loaded, _ = load_tensors(path, CONVERT)
    weights = _needed(_unwrapped(loaded))
    if _shapes(weights) != _expected(architecture):
        fits = [other for other in DEPTHS if _shapes(weights) == _expected(other)]
        raise PipelineError(
            f"The weights '{source}' do not fit {architecture}. "
            + (f"Add --backbone {fits[0]}." if fits else "They must have torchvision's names.")
        )
    return {name: value.float() for name, value in weights.items()}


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


def _shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


def _expected(architecture: str) -> dict[str, torch.Size]:
    return _shapes(_needed(skeleton(architecture).state_dict()))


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
