"""What a user asks of `extract` or `finetune`, checked."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.encoders.defaults import NAMED
from pipeline.encoders.resnet.layout import DEPTHS, default_source
from pipeline.encoders.spec import Range
from pipeline.errors import PipelineError, unknown
from pipeline.presets import preset

DEFAULTS = {"backbone": "resnet50", "stage": 3, "size": 224}
CHOICES = {
    "backbone": (*DEPTHS, *NAMED),
    "precision": ("auto", "fp32", "bf16", "fp16", "int8"),
    "storage": ("uint8", "float16"),
    "decode": ("full", "reduced"),
}
BOUNDS = {"stage": (1, 4), "size": (32, 2048), "workers": (1, 4096)}


@dataclass(frozen=True, kw_only=True)
class Handling:
    """What any encoder may be asked for. None, or `auto`, is as the store was made."""

    precision: str = "auto"
    storage: str | None = None
    decode: str | None = None
    range: Range | None = None

    @staticmethod
    def among(options: dict[str, Any]) -> Handling:
        fields = Handling.__dataclass_fields__
        return Handling(**{key: value for key, value in options.items() if key in fields})


@dataclass(frozen=True)
class Request(Handling):
    """For a ResNet."""

    backbone: str
    weights: str
    stage: int
    size: int

    @classmethod
    def of(cls, options: dict[str, Any], preset_name: str | None) -> Request:
        """Options that are not None override the preset, which overrides the defaults."""
        values: dict[str, Any] = DEFAULTS | (preset(preset_name).features if preset_name else {})
        values |= checked(options)
        if values["backbone"] not in DEPTHS:
            raise PipelineError(
                f"Self-attention is trained inside a ResNet, and {values['backbone']} is not one. "
                "Use it with `pipeline extract` and `pipeline train`."
            )
        values.setdefault("weights", default_source(values["backbone"]))
        return cls(**values)


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are given."""
    given = {key: value for key, value in options.items() if value is not None}
    for key, value in given.items():
        if key in CHOICES and value not in CHOICES[key]:
            raise unknown(key, str(value), CHOICES[key])
        if key in BOUNDS:
            low, high = BOUNDS[key]
            if not (isinstance(value, int) and low <= value <= high):
                raise PipelineError(
                    f"--{key} takes a whole number from {low} to {high}: {value!r}."
                )
    if "range" in given:
        given["range"] = _range(given["range"])
    return given


def _range(given: Any) -> Range:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except TypeError, ValueError:
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise PipelineError(
            f"Cannot read the range {given!r}. Give the values that are black and white, the lower "
            "first, such as --range 0,4095 or --range -160,240."
        )
    return low, high
