"""Any of transformers' models from settings and tensors in memory, and from nothing else."""

import re
from typing import Any

import torch

from pipeline.encoders.checkpoint import Checkpoint, Config
from pipeline.encoders.interface import Uninitialized, library
from pipeline.errors import PipelineError
from pipeline.system.tensors import Tensors

# Keys that could name code or files to fetch, and those that decide no feature.
IGNORED = (
    "auto_map",
    "_implementation",
    "_implementation_internal",
    "quantization_config",
    "transformers_weights",
    "class_info_file",
    "_name_or_path",
    "transformers_version",
    "dtype",
    "architectures",
    "id2label",
    "label2id",
)
# The roles in which a checkpoint's own class would decide the features.
DECIDING = ("AutoModel", "AutoImageProcessor", "AutoFeatureExtractor")
UNUSED = re.compile(r"(^|\.)(pooler\.|mask_token$|num_batches_tracked$|logit_(scale|bias)$)")


class UnfitTensorError(ValueError):
    """One is missing, or has another shape than the settings call for."""


def essentials(config: Config) -> Config:
    kept = {key: value for key, value in config.items() if not key.endswith(IGNORED)}
    return {key: essentials(part) if isinstance(part, dict) else part for key, part in kept.items()}


def check_plain(checkpoint: Checkpoint, given: Config) -> None:
    """Refuse settings without which the tensors may well load, but compute something else."""
    if given.get("quantization_config"):
        raise PipelineError(
            f"'{checkpoint.name}' is quantized. Name the checkpoint that it was made from."
        )
    named = given.get("auto_map") or {}
    with library("transformers") as transformers:
        for own in (named[role] for role in DECIDING if role in named):
            # Many checkpoints still name code that transformers has since taken in.
            if not hasattr(transformers, str(own).rpartition(".")[2]):
                raise PipelineError(
                    f"'{checkpoint.name}' needs its own code ({own}), which is never run. Choose "
                    "another checkpoint, such as a copy in timm's or transformers' own format."
                )


def settings_of(config: Config) -> Any:
    """Always of one of transformers' own classes."""
    with library("transformers") as transformers:
        if (kind := config.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise PipelineError(
                f"transformers {transformers.__version__} has no model of type '{kind}', and a "
                "checkpoint's own code is never run. Choose another checkpoint."
            )
        if not _wraps_another(config):
            settings = transformers.CONFIG_MAPPING[kind].from_dict(essentials(config))
            if not _wraps_another(settings.to_dict()):  # a part may be timm's by default
                return settings
    raise ValueError(f"a '{kind}' model is built around another one, which may be named alone")


def _wraps_another(config: Config) -> bool:
    """Such settings make transformers fetch a backbone, or hand arguments to timm unchecked."""
    named = config.get("backbone") or config.get("backbone_kwargs")
    wraps = named or "timm" in str(config.get("model_type"))
    return bool(wraps) or any(_wraps_another(v) for v in config.values() if isinstance(v, dict))


def build(kind: Any, settings: Any, tensors: Tensors) -> Any:
    """`kind` is a class, its name, or None for the settings' model without any task's head."""
    with library("transformers") as transformers:
        kind = (
            getattr(transformers, kind) if isinstance(kind, str) else kind or model_class(settings)
        )
        if not tensors:
            with Uninitialized():
                return kind(settings).eval()
        model, report = kind.from_pretrained(
            None,
            config=settings,
            state_dict=dict(tensors),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name the tensor here
        )
    if wrong := sorted(report["mismatched_keys"]):
        name, found, wanted = wrong[0]
        raise UnfitTensorError(
            f"{name} is {tuple(found)}, but its settings call for {tuple(wanted)}"
        )
    if missing := [name for name in report["missing_keys"] if not UNUSED.search(name)]:
        raise UnfitTensorError(f"it lacks the tensor {min(missing)}")
    return model


def model_class(settings: Any) -> Any:
    with library("transformers") as transformers:
        if type(settings) in transformers.MODEL_MAPPING:
            found = transformers.MODEL_MAPPING[type(settings)]
            return found[0] if isinstance(found, tuple | list) else found
        return getattr(transformers, type(settings).__name__.removesuffix("Config") + "Model")
