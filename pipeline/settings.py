"""Every setting of a run, and how a preset, a TOML file and --set combine.

Keys are flat; each belongs to one of the three groups. `Asked` is what a user gave, and
training/defaults.py resolves it into whole groups.
"""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pipeline.errors import PipelineError, unknown
from pipeline.presets import preset
from pipeline.questions.formats.files import decode_text, read_bytes
from pipeline.questions.splits import split_name

MODELS = ("relation", "updown", "light")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Count = Annotated[int, Meta(ge=1, le=10**9)]
Share = Annotated[float, Meta(ge=0, lt=1)]


class ModelSettings(Struct, frozen=True):
    model: str = "relation"  # or updown, light, or a user's package.module:Class
    arguments: dict[str, Any] = {}  # for its constructor, from the keys model.NAME
    image: bool = True  # false answers from the question alone
    prior: bool = True
    normalize: Literal["none", "unit", "standard"] = "standard"
    location_positions: bool = True
    answer_vectors: bool = True
    dropout: Share = 0.0
    word_dropout: Share = 0.0
    feature_noise: Annotated[float, Meta(ge=0)] = 0.0
    classifier_width: Annotated[int, Meta(ge=1, le=65536)] = 1024
    # The light model's.
    sentence_encoder: str = MINILM
    glimpses: bool = True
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
        if self.model not in MODELS and not re.fullmatch(r"[\w.]+:[\w.]+", self.model):
            raise ValueError(f"choose from {', '.join(MODELS)}, or give package.module:Class")


class Recipe(Struct, frozen=True):
    splits: Annotated[tuple[str, ...], Meta(min_length=1)] = ("train",)
    answers: Count = 3000
    word_vectors: str = "minilm"
    rule: Literal["auto", "2021", "2016", "exact", "consensus"] = "auto"
    loss: Literal["softmax", "binary"] = "softmax"
    optimizer: Literal["amsgrad", "adamax"] = "amsgrad"
    learning_rate: Annotated[float, Meta(gt=0)] = 7e-4
    inner_rate: Annotated[float, Meta(ge=0)] = 1.0
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    average_steps: Annotated[int, Meta(ge=0)] = 0
    batch_size: Count = 512
    group_size: Count = 8
    epochs: Count = 30
    patience: Annotated[int, Meta(ge=0)] = 0
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    precision: Literal["fp32", "bf16"] = "fp32"
    checkpoint_seconds: Annotated[float, Meta(ge=0)] = 60


class AttentionSettings(Struct, frozen=True):
    blocks: str = "3:2,4,6"
    modulation: Literal["none", "gamma", "beta"] = "none"
    gamma_sigmoid: bool = False
    gamma_zero: bool = False


GROUPS = (ModelSettings, Recipe, AttentionSettings)
FIELDS = {f.name: (group, f) for group in GROUPS for f in msgspec.structs.fields(group)}
del FIELDS["arguments"]
DEFAULTS = {name: described.default for name, (_, described) in FIELDS.items()}
# Unless they are given, these follow from the data, the store and the device.
DERIVED = (
    *("model", "prior", "dropout", "word_dropout", "feature_noise", "learning_rate", "inner_rate"),
    *("warmup_steps", "average_steps", "batch_size", "group_size", "epochs", "patience"),
    *("precision", "classifier_width"),
)
# These say when to stop and to save, not what is computed, so a run may change them.
FREE = ("epochs", "patience", "checkpoint_seconds")
PATHS = ("word_vectors", "sentence_encoder")  # whose letter case matters
ARGUMENT = "model."


@dataclass(frozen=True)
class Asked:
    """What a user gave, each value checked. In the groups, the rest stands at its default."""

    values: Mapping[str, Any] = field(default_factory=dict)
    #: Keys that came with a preset or a whole table, and so may go unused without a word.
    loose: frozenset[str] = frozenset()
    preset: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Asked:
        pairs = values.items() if isinstance(values, Mapping) else values
        return cls(dict(parse(key, value) for key, value in pairs))

    def __or__(self, later: Asked) -> Asked:
        loose = self.loose - set(later.values) | later.loose
        return Asked({**self.values, **later.values}, loose, later.preset or self.preset)

    def loosened(self) -> Asked:
        return Asked(self.values, frozenset(self.values), self.preset)

    @property
    def given(self) -> dict[str, Any]:
        """Without those that are `auto`."""
        return {key: value for key, value in self.values.items() if value is not None}

    @property
    def model(self) -> ModelSettings:
        own = {k.removeprefix(ARGUMENT): v for k, v in self.given.items() if k not in FIELDS}
        return msgspec.convert(self.given | {"arguments": own}, ModelSettings)

    @property
    def recipe(self) -> Recipe:
        return msgspec.convert(self.given, Recipe)

    @property
    def attention(self) -> AttentionSettings:
        return msgspec.convert(self.given, AttentionSettings)


def gather(
    preset_name: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | Iterable[str] | None = None,
    **options: Any,
) -> Asked:
    """Later sources win: preset, file, `settings` (a mapping or --set's texts), named options."""
    given = _flatten(read_toml(Path(config))) if config else []
    if isinstance(settings, Mapping):
        given += settings.items()
    else:
        given += map(_assignment, settings or ())
    given += [(key, value) for key, value in options.items() if value is not None]
    paper = Asked.of(preset(preset_name).settings if preset_name else {}).values
    return Asked(paper, frozenset(paper), preset_name) | Asked.of(given)


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise PipelineError(f"--set takes KEY=VALUE, such as top_k=60; got '{text}'.")
    return key, value.strip()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(read_bytes(path), path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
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
    if key.strip().startswith(ARGUMENT):
        return key.strip(), _argument(key, value)
    key = key.strip().lower().replace("-", "_")
    if key not in FIELDS:
        raise unknown("setting", key, FIELDS)
    group, described = FIELDS[key]
    given = value
    if key in DERIVED and (value is None or str(value).lower() == "auto"):
        return key, None
    if isinstance(value, type):
        value = f"{value.__module__}:{value.__qualname__}"
    if isinstance(described.default, tuple) and not isinstance(value, list | tuple):
        items = [item.strip(" '\"") for item in str(value).strip("[]()").split(",")]
        value = [item for item in items if item and item != "none"]
        value = [int(item) if key == "scales" and item.isdecimal() else item for item in value]
    elif isinstance(described.default, str):
        exact = key in PATHS or (key == "model" and ":" in str(value))
        value = str(value) if exact else str(value).lower()
    elif isinstance(value, str) and value.startswith("."):
        value = f"0{value}"
    try:
        value = getattr(msgspec.convert({key: value}, group, strict=False), key)
        if isinstance(value, float) and not math.isfinite(value):
            raise msgspec.ValidationError("Expected a finite number")
    except msgspec.ValidationError as error:
        reason = str(error).partition(" - at")[0]
        if choices := getattr(described.type, "__args__", ()) if "enum" in reason else ():
            reason = f"choose from {', '.join(map(str, choices))}" if key != "scales" else reason
        raise PipelineError(f"Cannot set {key} to '{given}': {reason}.") from None
    return key, tuple(dict.fromkeys(map(split_name, value))) if key == "splits" else value


def _argument(key: str, value: Any) -> Any:
    """As run.json will hold it. Text that is JSON, such as 3 or true, stands for that value."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    try:
        return json.loads(json.dumps(value))
    except TypeError, ValueError:
        raise PipelineError(f"Cannot set {key}: give text, a number, or a list of them.") from None


def flat(*groups: Struct | None) -> dict[str, Any]:
    """The groups' settings under the keys that --set takes."""
    values = {k: v for group in groups if group for k, v in msgspec.structs.asdict(group).items()}
    own = values.pop("arguments", {})
    return values | {ARGUMENT + name: value for name, value in own.items()}
