"""Reading a SigLIP, CLIP, DINOv2 or BLIP checkpoint into plain tensors and a small config."""

from dataclasses import dataclass
from math import isqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.pretrained import naming
from pipeline.encoders.pretrained.families import BLIP, CLIP, DINOV2, FAMILIES, SIGLIP
from pipeline.encoders.pretrained.source import (
    Config,
    Source,
    Weights,
    compact,
    quiet_transformers,
    read_json,
)
from pipeline.encoders.pretrained.text_weights import read_text
from pipeline.errors import PipelineError
from pipeline.system.console import say
from pipeline.system.tensors import Tensors

Colour = tuple[float, float, float]
RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's order
MOST_PATCHES = 128  # along a side
_OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
USUAL_COLOURS: dict[str, Any] = {
    SIGLIP: ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    DINOV2: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    BLIP: _OPENAI,
    CLIP: _OPENAI,
}


@dataclass(frozen=True)
class Checkpoint:
    family: str
    size: int
    resampling: str  # the name of Pillow's filter, in lower case
    mean: Colour  # of pixels between 0 and 1
    spread: Colour
    channels: int
    grid: tuple[int, int]
    extra: int  # rows after the grid: any registers, then the class token
    config: Config
    vision: Tensors
    text: Tensors  # what a prior needs beyond the features; empty if the model knows no text


def load_checkpoint(backbone: str | None, source: str, size: int | None = None) -> Checkpoint:
    """`source` is a folder or a name on Hugging Face. `size` replaces the checkpoint's own."""
    files = Source(source)
    with files.understood():
        family = _family(files, backbone)
        kind = quiet_transformers().CONFIG_MAPPING[files.config["model_type"]]
        settings = kind.from_dict(dict(files.config))
        seeing = getattr(settings, "vision_config", settings)
        config: Config = {"family": family} | _preprocessing(files, family, seeing, size)
        config["vision"] = naming.shape(seeing, source)
        weights = files.weights()
        vision = _vision(weights, config, seeing)
        config["text"], text = read_text(files, weights, family, settings)
        vision, text = (
            {name: t if t.dtype == torch.uint8 else compact(t, source) for name, t in part.items()}
            for part in (vision, text)
        )
        channels, side = vision["positions"].shape[1], config["size"] // config["patch"]
        if channels != seeing.hidden_size or channels % config["vision"]["heads"]:
            raise ValueError(f"the weights have {channels} channels, unlike config.json")
    return Checkpoint(
        family=family,
        size=config["size"],
        resampling=config["resampling"],
        mean=tuple(config["mean"]),
        spread=tuple(config["spread"]),
        channels=channels,
        grid=(side, side),
        extra=len(vision.get("extra", ())),
        config=config,
        vision=vision,
        text=text,
    )


def _family(source: Source, backbone: str | None) -> str:
    kind = source.config.get("model_type")
    if (family := FAMILIES.get(kind or "")) is None:
        raise PipelineError(
            f"'{source.name}' is a model of type '{kind}'. Give --weights a SigLIP (of a fixed "
            "resolution), CLIP, DINOv2 or BLIP checkpoint in transformers' format."
        )
    if backbone not in (None, family) and family != CLIP:
        raise PipelineError(
            f"'{source.name}' is a {family} checkpoint, not {backbone}. Use --backbone {family}."
        )
    return family


def _preprocessing(source: Source, family: str, seeing: Any, size: int | None) -> Config:
    found: Config = {}
    if path := source.find("preprocessor_config.json", "processor_config.json"):
        found = read_json(path)
        found = found.get("image_processor", found)
    else:
        say(f"'{source.name}' has no preprocessor_config.json, so {family}'s usual one is used.")
    mean, spread = USUAL_COLOURS[family]
    found = {key: value for key, value in found.items() if value is not None}
    mean, spread = found.get("image_mean", mean), found.get("image_std", spread)
    if found.get("do_normalize") is False:
        mean, spread = 0.0, 1.0
    unit = 255 * (found.get("rescale_factor", 1 / 255) if found.get("do_rescale", True) else 1)
    mean, spread = (
        torch.tensor(values, dtype=torch.float64).expand(3).div(unit).round(decimals=8).tolist()
        for values in (mean, spread)
    )
    if min(spread) <= 0:
        raise ValueError("image_std is not positive")
    patch = _side(seeing.patch_size)
    if size is None:
        # DINOv2 was trained last at 518 px, and its processor gives it crops of 224.
        cropped = found.get("do_center_crop", family in (DINOV2, CLIP)) and found.get("crop_size")
        size = _side(cropped or found.get("size") or seeing.image_size)
    if not patch <= size <= patch * MOST_PATCHES:
        raise PipelineError(
            f"'{source.name}' takes patches of {patch} px, so --size must be between {patch} and "
            f"{patch * MOST_PATCHES}, not {size}."
        )
    resampling = RESAMPLINGS[int(found.get("resample", 3))]
    return {"size": size, "patch": patch, "resampling": resampling, "mean": mean, "spread": spread}


def _side(size: Any) -> int:
    """The pictures are made square."""
    if isinstance(size, dict):
        return int(size.get("height") or size["shortest_edge"])
    return int(size[0] if isinstance(size, list | tuple) else size)


def _vision(weights: Weights, config: Config, seeing: Any) -> Tensors:
    family, shape = config["family"], config["vision"]
    if family == DINOV2:
        tensors = _dinov2(weights.around("embeddings.cls_token"), shape, seeing)
    else:
        tower = weights.around("embeddings.patch_embedding.weight")
        tensors = _clip_like(tower, family, shape["layers"])
    patches = tensors["patches.weight"]  # (C, colours, patch, patch)
    if patches.shape[1:] != (3, config["patch"], config["patch"]):
        raise ValueError(f"patches are {tuple(patches.shape[1:])}, not square and in colour")
    tensors["patches.weight"] = patches.permute(0, 2, 3, 1).flatten(1)
    positions = tensors["positions"].float().reshape(-1, len(patches))
    if family != SIGLIP:
        first = tensors.pop("class").reshape(1, -1) + positions[:1]
        registers = tensors.pop("registers", first[:0]).reshape(-1, len(patches))
        tensors["extra"], positions = torch.cat([registers, first]), positions[1:]
    smooth = seeing.model_type == "dinov2_with_registers"
    tensors["positions"] = _resized(positions, config["size"] // config["patch"], smooth)
    return tensors


def _clip_like(weights: Weights, family: str, count: int) -> Tensors:
    names = {"patches": ["embeddings.patch_embedding"]}
    # CLIP's last norm is for the class token alone, and so belongs to its head.
    names |= (
        {"first_norm": ["pre_layrnorm"]} if family == CLIP else {"last_norm": ["post_layernorm"]}
    )
    layer = naming.BLIP_VISION_LAYER if family == BLIP else naming.CLIP_LAYER
    tensors = naming.renamed(weights, names)
    tensors |= naming.layers(weights.under("encoder.layers."), layer, count)
    table = "embeddings.position_embedding"
    tensors["positions"] = weights[table if family == BLIP else f"{table}.weight"]
    if family != SIGLIP:
        tensors["class"] = weights["embeddings.class_embedding"]
    return tensors


def _dinov2(weights: Weights, shape: Config, seeing: Any) -> Tensors:
    layer, blocks = dict(naming.DINOV2_LAYER), weights.under("encoder.layer.")
    if "0.attention.q_proj.weight" in blocks:  # as transformers names them in memory
        layer |= {"qkv": [f"attention.{part}_proj" for part in "qkv"], "out": ["attention.o_proj"]}
    if seeing.use_swiglu_ffn:
        shape["activation"] = "swiglu"
        layer |= {"up": ["mlp.weights_in"], "down": ["mlp.weights_out"]}
        if "0.mlp.gate_proj.weight" in blocks:
            layer |= {"up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    ends = {"patches": ["embeddings.patch_embeddings.projection"], "last_norm": ["layernorm"]}
    tensors = naming.renamed(weights, ends) | naming.layers(blocks, layer, shape["layers"])
    for n in range(shape["layers"]):  # kept apart, since the products can be too small for float16
        tensors[f"{n}.out.scale"] = blocks[f"{n}.layer_scale1.lambda1"]
        tensors[f"{n}.down.scale"] = blocks[f"{n}.layer_scale2.lambda1"]
    tensors["class"] = weights["embeddings.cls_token"]
    tensors["positions"] = weights["embeddings.position_embeddings"]
    if "embeddings.register_tokens" in weights:
        tensors["registers"] = weights["embeddings.register_tokens"]
    return tensors


def _resized(positions: Tensor, side: int, smooth: bool) -> Tensor:
    """(n², C) to (side², C)."""
    if len(positions) == side * side:
        return positions
    table = positions.T.reshape(1, -1, isqrt(len(positions)), isqrt(len(positions)))
    # In float64, so that every machine rounds it to the same float32, and so to the same hash.
    table = functional.interpolate(table.double(), (side, side), mode="bicubic", antialias=smooth)
    return table[0].flatten(1).T
