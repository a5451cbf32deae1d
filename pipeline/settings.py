"""Every setting of a run, and how a preset, a TOML file and --set combine.

Keys are flat; each belongs to one of the three groups. None means "derive it from the data".
"""

import math
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pipeline.errors import PipelineError, unknown
from pipeline.presets import preset
from pipeline.questions.dataset import split_name
from pipeline.questions.sources import decode_text, read_bytes

Count = Annotated[int, Meta(ge=1, le=10**9)]
Share = Annotated[float, Meta(ge=0, lt=1)]


class ModelSettings(Struct, frozen=True):
    model: Literal["relation", "updown"] = "relation"
    image: bool = True  # false answers from the question alone
    normalize: Literal["none", "unit", "standard"] = "standard"
    location_positions: bool = True
    answer_vectors: bool = True
    dropout: Share | None = None
    word_dropout: Share | None = None
    feature_noise: Annotated[float, Meta(ge=0)] | None = None
    classifier_width: Annotated[int, Meta(ge=1, le=65536)] = 1024
    # The relation model's ablations. No scales at all is the baseline of its Table 1.
    scales: tuple[Count | Literal["all"], ...] = (7, 13, "all")
    word_positions: bool = True
    masked_attention: bool = True
    fusion_gate: bool = True
    attentive_pooling: bool = True
    visual_relations: bool = True
    top_k: Count = 100

    def __post_init__(self) -> None:
        if any(scale != "all" and scale % 2 == 0 for scale in self.scales):
            raise ValueError("a scale is an odd number of words, or 'all'")


class Recipe(Struct, frozen=True):
    splits: Annotated[tuple[str, ...], Meta(min_length=1)] = ("train",)
    answers: Count = 3000
    word_vectors: str = "minilm"
    rule: Literal["2021", "2016"] = "2021"
    loss: Literal["softmax", "binary"] = "softmax"
    optimizer: Literal["amsgrad", "adamax"] = "amsgrad"
    learning_rate: Annotated[float, Meta(gt=0)] | None = None
    inner_rate: Annotated[float, Meta(ge=0)] | None = None
    warmup_steps: Annotated[int, Meta(ge=0)] | None = None
    average_steps: Annotated[int, Meta(ge=0)] | None = None
    batch_size: Count | None = None
    group_size: Count | None = None
    epochs: Count | None = None
    patience: Annotated[int, Meta(ge=0)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    checkpoint_seconds: Annotated[float, Meta(ge=0)] = 60


class AttentionSettings(Struct, frozen=True):
    blocks: str = "3:2,4,6"
    modulation: Literal["none", "gamma", "beta"] = "none"
    gamma_sigmoid: bool = False
    gamma_zero: bool = False


GROUPS = (ModelSettings, Recipe, AttentionSettings)
FIELDS = {f.name: (group, f) for group in GROUPS for f in msgspec.structs.fields(group)}
DEFAULTS = {name: field.default for name, (_, field) in FIELDS.items()}
# These say when to stop and to save, not what is computed, so a run may change them.
FREE = ("epochs", "patience", "checkpoint_seconds")


def gather(
    preset_name: str | None, config: Path | None, assignments: Iterable[str], **options: Any
) -> dict[str, Any]:
    """What the user asked for. Later sources win: preset, file, --set, named options."""
    given = list(preset(preset_name).settings.items()) if preset_name else []
    if config is not None:
        given += _flatten(read_toml(config))
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise PipelineError(f"--set takes KEY=VALUE, such as top_k=60; got '{assignment}'.")
        given.append((key, value.strip()))
    given += [(key, value) for key, value in options.items() if value is not None]
    return dict(parse(key, value) for key, value in given)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(read_bytes(path), path))
    except tomllib.TOMLDecodeError as error:
        raise PipelineError(f"{path} is not valid TOML: {error}.") from None


def _flatten(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """TOML sections only organise a file; they are no part of a key."""
    return [
        pair
        for key, value in table.items()
        for pair in (_flatten(value) if isinstance(value, dict) else [(key, value)])
    ]


def parse(key: str, value: Any) -> tuple[str, Any]:
    """Check one setting, and give it its type."""
    key = key.strip().lower().replace("-", "_")
    if key not in FIELDS:
        raise unknown("setting", key, FIELDS)
    group, field = FIELDS[key]
    given = value
    if isinstance(field.default, tuple) and not isinstance(value, list | tuple):
        items = [item.strip(" '\"") for item in str(value).strip("[]()").split(",")]
        value = [item for item in items if item and item != "none"]
        value = [int(item) if key == "scales" and item.isdecimal() else item for item in value]
    elif isinstance(field.default, str):
        value = str(value) if key == "word_vectors" else str(value).lower()
    elif field.default is None and value == "auto":
        value = None
    elif isinstance(value, str) and value.startswith("."):
        value = f"0{value}"
    try:
        value = getattr(msgspec.convert({key: value}, group, strict=False), key)
        if isinstance(value, float) and not math.isfinite(value):
            raise msgspec.ValidationError("Expected a finite number")
    except msgspec.ValidationError as error:
        reason = str(error).partition(" - at")[0]
        if choices := getattr(field.type, "__args__", ()) if "enum" in reason else ():
            reason = f"choose from {', '.join(map(str, choices))}" if key != "scales" else reason
        raise PipelineError(f"Cannot set {key} to '{given}': {reason}.") from None
    return key, tuple(dict.fromkeys(map(split_name, value))) if key == "splits" else value


def flat(*groups: Struct | None) -> dict[str, Any]:
    return {k: v for group in groups if group for k, v in msgspec.structs.asdict(group).items()}
