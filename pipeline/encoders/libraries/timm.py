"""timm's models, from the config.json and model.safetensors that it publishes."""

from typing import Any

from torch import Tensor

from pipeline.encoders.checkpoint import CONFIG, Checkpoint, Config
from pipeline.encoders.interface import (
    Adapter,
    Description,
    Features,
    Network,
    Uninitialized,
    colour,
    grey,
    library,
)
from pipeline.errors import PipelineError

# Arguments with which timm would read a file or fetch one, or wrap the model in another.
FORBIDDEN = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "out_indices")
KEPT = ("input_size", "fixed_input_size", "label_offset")  # of what is published with the weights


class Timm(Adapter):
    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        config = checkpoint.json(CONFIG)
        return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")

    @staticmethod
    def describe(checkpoint: Checkpoint, size: int | None) -> Description:
        given = checkpoint.json(CONFIG)
        name, arguments = given["architecture"], given.get("model_args") or {}
        with library("timm") as timm:
            check_model(timm, name, arguments)
            usual = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        published = usual.to_dict() | given.get("pretrained_cfg", given)
        bands, own, _ = published["input_size"]
        if published["fixed_input_size"] and isinstance(arguments.get("img_size"), int):
            own = arguments["img_size"]
        classes = arguments.get("num_classes", given.get("num_classes", published["num_classes"]))
        if given.get("architectures") == ["TimmWrapperModel"]:  # transformers drops the classifier
            classes = 0
        config = {
            "architecture": name,
            "arguments": arguments
            | {"num_classes": classes, "in_chans": arguments.get("in_chans", bands)},
            "published": {key: published[key] for key in KEPT if key in published},
        }
        colour([0] * config["arguments"]["in_chans"])
        statistics = colour(published["mean"]), colour(published["std"])
        return Description(name, config, size or own, published["interpolation"], *statistics)

    def image_tower(self) -> Network:
        name, arguments = self.config["architecture"], dict(self.config["arguments"])
        published = {key: value for key, value in self.config["published"].items() if key in KEPT}
        if published["fixed_input_size"] or "img_size" in arguments:
            arguments["img_size"] = self.size  # timm then resizes the positions as it loads them
        # With as many classes as were published, timm insists on every tensor.
        published |= {"num_classes": arguments["num_classes"]}
        published |= {
            "state_dict": {
                k: v.float() if v.is_floating_point() else v for k, v in self.vision.items()
            }
        }
        with library("timm") as timm, Uninitialized():
            check_model(timm, name, arguments)
            model = timm.create_model(name, bool(self.vision), published, **arguments)
        prepare = grey if arguments["in_chans"] == 1 else Tensor.float
        return Network(model, lambda x: features_of(model, prepare(x)))


def check_model(timm: Any, name: str, arguments: Config) -> None:
    if not timm.is_model(name) or any(mark in name for mark in ":/\\"):
        raise PipelineError(
            f"timm {timm.__version__} has no architecture '{name}', and a checkpoint's own code is "
            "never run. Run `pip install --upgrade timm`, or choose another checkpoint."
        )
    if forbidden := [key for key in arguments if key.startswith(FORBIDDEN)]:
        raise PipelineError(
            f"The checkpoint's settings give timm '{forbidden[0]}', which is never passed on. "
            "Remove it from a copy of the checkpoint, or choose another one."
        )


def is_channels_last(model: Any) -> bool:
    return getattr(model, "output_fmt", None) == "NHWC"


def features_of(model: Any, x: Tensor) -> Features:
    y = model.forward_features(x)
    y = y[-1] if isinstance(y, list) else y  # of several branches, as CrossViT has, the widest
    if y.ndim == 3 and y.shape[1] <= 2:  # PiT returns only its class tokens
        maps = model.forward_intermediates(x, 1, intermediates_only=True)[0]
        return Features(maps.permute(0, 2, 3, 1), y)
    if y.ndim == 3:
        return Features.of_tokens(y, getattr(model, "num_prefix_tokens", None))
    return Features.of_maps(y if is_channels_last(model) else y.permute(0, 2, 3, 1))
