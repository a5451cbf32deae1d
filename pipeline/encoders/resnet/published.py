"""What a checkpoint's config.json says. Tensors of the right shapes may belong to another net."""

from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from pipeline.encoders.checkpoint import CONFIG, Checkpoint, Config, is_checkpoint
from pipeline.encoders.resnet.layout import DEPTHS, default_source
from pipeline.encoders.spec import IMAGENET_MEAN, IMAGENET_SPREAD, Colour
from pipeline.errors import PipelineError

# What timm's models may be built with, and still compute the same before their classifier.
HARMLESS = {"num_classes", "global_pool", "drop_rate", "drop_path_rate", "drop_block_rate"}
HARMLESS |= {"zero_init_last", "in_chans", "features_only", "out_indices", "output_stride"}


def resnet_in(source: str) -> str | None:
    """Which of torchvision's ResNets a checkpoint says that it is, or has inside it."""
    config = _read(source, CONFIG)
    named = _architecture(config)
    return named if named in DEPTHS and _changes(config).keys() <= HARMLESS else None


def check_network(architecture: str, source: str, stage: int) -> None:
    """Refuse a checkpoint that computes something else before the end of `stage`."""
    config = _read(source, CONFIG)
    named = _architecture(config) or config.get("model_type") or architecture
    if unusual := sorted(_changes(config).keys() - HARMLESS):
        named = f"{named} with its own {', '.join(unusual)}"
    if named in DEPTHS and named != architecture:
        raise PipelineError(
            f"The weights '{source}' do not fit {architecture}. Add --backbone {named}."
        )
    if named != architecture:
        raise PipelineError(
            f"By its config.json, '{source}' is {named}, and not torchvision's {architecture}. "
            "Give it to `pipeline extract` without --backbone, or use other --weights, such as "
            f"{default_source(architecture)}."
        )
    stride = (_part(config, "backbone_config") | _changes(config)).get("output_stride")
    stride = stride or (16 if config.get("dilation") else 32)
    if stride != 32 and stage > (last := 3 if stride == 16 else 2):
        raise PipelineError(
            f"By its config.json, '{source}' has dilated convolutions after stage {last}, which "
            f"are not supported. Use `pipeline extract` with --stage {last}, or other --weights."
        )


def own_size(source: str) -> int | None:
    """The side of the pictures that timm says the network was trained on."""
    config = _read(source, CONFIG)
    shape = (_part(config, "pretrained_cfg") or config).get("input_size")
    return shape[-1] if isinstance(shape, list) and shape else None


def preprocessing(source: str) -> tuple[str, Colour, Colour]:
    """The filter, the mean and the spread that the network was trained with."""
    config = _read(source, CONFIG)
    if "model_type" in config and "pretrained_cfg" not in config:  # transformers' layout
        found = _read(source, "preprocessor_config.json")
        mean, spread = found.get("image_mean"), found.get("image_std")
        resampling = found.get("resample")
        if found.get("do_normalize") is False:
            mean, spread = (0, 0, 0), (1, 1, 1)
    else:
        found = _part(config, "pretrained_cfg") or config
        mean, spread = found.get("mean"), found.get("std")
        resampling = found.get("interpolation")
    mean, spread = (
        _colour(source, mean or IMAGENET_MEAN),
        _colour(source, spread or IMAGENET_SPREAD),
    )
    if min(spread) <= 0:
        raise _unusable(source, spread)
    named = (kind.name.lower() for kind in Resampling if resampling in (kind, kind.name.lower()))
    return next(named, "bilinear"), mean, spread


def _architecture(config: Config) -> str | None:
    """As timm names it, also inside one of transformers' detectors."""
    inner = _part(config, "backbone_config")
    names = (config.get("architecture"), config.get("backbone"), inner.get("backbone"))
    name = next((name for name in (*names, inner.get("architecture")) if isinstance(name, str)), "")
    name = name.partition(".")[0].rpartition("/")[2]
    for maker in ("tv_", "ssl_", "swsl_", "ig_"):  # timm's older names for torchvision's networks
        name = name.removeprefix(maker)
    return name or None


def _changes(config: Config) -> Config:
    return _part(config, "model_args") | _part(config, "backbone_kwargs")


def _read(source: str, name: str) -> Config:
    """Empty where the weights come with no such file."""
    if source in map(default_source, DEPTHS):
        return {"architecture": Path(source).stem}
    return Checkpoint(source).json(name) if is_checkpoint(source) else {}


def _part(config: Config, key: str) -> Config:
    return dict(part) if isinstance(part := config.get(key), dict) else {}


def _colour(source: str, values: Any) -> Colour:
    try:
        red, green, blue = map(float, values)
    except TypeError, ValueError:
        raise _unusable(source, values) from None
    return red, green, blue


def _unusable(source: str, values: Any) -> PipelineError:
    return PipelineError(
        f"'{source}' gives {values} as a mean or spread of red, green and blue. Mend its "
        "configuration, or use other --weights."
    )
