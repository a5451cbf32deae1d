"""A ResNet's weights under torchvision's names: from the hub, from a file, or random."""

import math
from pathlib import Path

import torch

from pipeline.encoders.resnet.layout import DEPTHS, STEM, Place, default_source, layers, places
from pipeline.encoders.resnet.published import check_network, is_hub_name
from pipeline.errors import PipelineError
from pipeline.system.hub import fetch
from pipeline.system.tensors import Tensors, load_tensors, under

ATTENTION = "attention."  # prefix of tuned self-attention weights kept beside the ResNet's
OTHERWISE = "have torchvision's names, or be a SigLIP, CLIP, DINOv2 or BLIP checkpoint's folder"
CONVERT = (
    "Pickled weights (.pth, .pt, .bin) can run code, so they are never loaded. If you trust the "
    "file, convert it: safetensors.torch.save_file(torch.load(FILE), 'weights.safetensors')."
)


def load_weights(architecture: str, source: str, stage: int = 4) -> Tensors:
    """All four stages' weights, checked against the architecture as far as `stage` is run."""
    if source == "random":
        return _random(architecture)
    check_network(architecture, source, stage)
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    elif not path.exists():
        if not is_hub_name(source):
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
            + (f"Add --backbone {fits[0]}." if fits else f"They must {OTHERWISE}.")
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


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in weights.items()}


def _expected(architecture: str) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for place in places(architecture):
        body, shortcut = layers(architecture, place)
        for layer in filter(None, (*body, shortcut)):
            shapes[f"{layer.name}.weight"] = layer.shape
            for part in ("weight", "bias", "running_mean", "running_var"):
                shapes[f"{layer.norm}.{part}"] = layer.shape[:1]
    return shapes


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
