"""All that decides a store's values, as data. The list of images is no part of it."""

from typing import Any, Literal

import msgspec

from pipeline.encoders.resnet.layout import Place, output_shape
from pipeline.errors import differences
from pipeline.pictures.spec import PIXEL_RULES, Range
from pipeline.system.hashes import json_hash
from pipeline.system.sketches import unlike

Colour = tuple[float, float, float]
Precision = Literal["fp32", "bf16", "fp16", "int8"]
Storage = Literal["uint8", "float16"]

IMAGENET_MEAN, IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Extraction(msgspec.Struct, frozen=True, kw_only=True, tag="extraction", tag_field="source"):
    """Features computed from images."""

    family: str = "resnet"  # torchvision's; or the library that builds the network
    backbone: str  # the architecture
    config: dict[str, Any] = {}  # what the library needs beside the weights
    weights: str  # hash of the weights before the cut, tuned self-attention included
    text: str | None = None  # hash of the text side's weights
    stage: int = 0  # a ResNet's cut; other networks are run whole
    block: int = 0  # the last block of `stage` that is run
    attention: str | None = None  # the blocks with self-attention

    size: int
    decode: Literal["full", "reduced"] = "full"
    pixel_rules: int = PIXEL_RULES
    range: Range | None = None  # black and white in deep pictures; None until there is one
    window: Literal["file", "range"] | None = None  # of scans with their own; None until decided
    resampling: str = "bilinear"
    mean: Colour = IMAGENET_MEAN
    spread: Colour = IMAGENET_SPREAD

    channels: int = 0
    grid: tuple[int, int] = (0, 0)
    extra: int = 0  # rows after the grid's, such as a class token
    storage: Storage = "uint8"
    calibration: tuple[float, ...] | None = None  # int8: each layer's largest value

    # Only recorded, a ResNet's int8 apart: the others round the same features.
    precision: Precision = "fp32"
    managed: bool = False  # whether a picture had a colour profile that matters, or further bands
    needs_rules_3: bool = False  # whether a picture would differ under rules 2
    weights_source: str | None = None
    weights_revision: str | None = None  # the commit on the Hub
    weights_stamp: str | None = None  # while a checkpoint's files keep it, they are not read again

    @property
    def cut(self) -> Place:
        return self.stage, self.block

    @property
    def is_cut(self) -> bool:
        """Whether these are a ResNet's inner maps, full of zeros, and no finished output."""
        return self.family == "resnet"

    @property
    def title(self) -> str:
        return f"{self.backbone} stage {self.stage}" if self.is_cut else self.backbone

    @property
    def locations(self) -> int:
        return self.grid[0] * self.grid[1] + self.extra

    @property
    def awaits_range(self) -> bool:
        """Whether its first deep picture is still to come."""
        return self.pixel_rules > 1 and self.range is None


class Import(msgspec.Struct, frozen=True, tag="import", tag_field="source"):
    """Features made elsewhere."""

    channels: int
    locations: int  # the most that an image may have
    grid: tuple[int, int] | None  # None for a list of boxes
    storage: Storage
    detector: str | None = None  # a sketch of the values, to tell apart features of one shape

    @property
    def extra(self) -> int:
        return 0


Identity = Extraction | Import


def describe(identity: Identity) -> dict[str, Any]:
    """What must match, short enough to show."""
    described = dict(msgspec.to_builtins(identity))
    described.pop("detector", None)  # a sketch, which is never compared by equality
    if isinstance(identity, Extraction):
        del described["managed"], described["weights_source"], described["weights_stamp"]
        del described["needs_rules_3"], described["weights_revision"]
        described["precision"] = "int8" if identity.precision == "int8" else "floating point"
        described["range"] = identity.range and range_text(identity.range)
        for key in ("calibration", "config"):
            described[key] = json_hash(described[key]) if described[key] else None
    return described


def range_text(span: Range) -> str:
    """As --range takes it, with no digit lost."""
    return ",".join(repr(float(end)).removesuffix(".0") for end in span)


def mismatch(trained: Identity, offered: Identity) -> str:
    """Why a run cannot use a store, and the mend, as lines to follow a colon. Empty if it can."""
    has, given = describe(trained), describe(offered)
    mend = "Use a store made with the run's settings, or train another --run."
    if isinstance(trained, Extraction) and isinstance(offered, Extraction):
        if None in (trained.text, offered.text):  # it decides no feature
            given["text"] = has["text"]
        if not trained.is_cut:  # int8 moves its features, but leaves a model's score as it was
            given["precision"] = has["precision"]
        # How a kind of picture is treated matters only if both sides may have had some.
        if trained.awaits_range or offered.awaits_range:
            given["range"] = has["range"]
        if None in (trained.window, offered.window):
            given["window"] = has["window"]
        older, newer = sorted((trained, offered), key=lambda one: one.pixel_rules)
        needed = 3 if newer.needs_rules_3 else 2 if newer.managed or newer.range else 1
        if needed <= older.pixel_rules:
            given["pixel_rules"] = has["pixel_rules"]
        option = "--like RUN"
        if trained.range and trained.window != "file" and given | {"range": has["range"]} == has:
            option = f"--range {has['range']}"
        mend = f"Extract into a new --features path with {option}, or train another --run."
    changed = differences(has, given)
    if not changed and isinstance(trained, Import) and isinstance(offered, Import):
        evidence = unlike(trained.detector, offered.detector)
        changed = f"\n  detector: another one ({evidence})" if evidence else ""
        mend = (
            "Use the features of the run's detector, or train another --run. If one detector made "
            "both, import into a new store with --like and the run's own store."
        )
    return changed and f"{changed}\n{mend}"


def migrated(described: dict[str, Any]) -> dict[str, Any]:
    """Today's form of the identity in a store of format 1, or in a run of format 1 or 2."""
    if "preprocessing" not in described:
        return described
    kept = {key: value for key, value in described.items() if key != "preprocessing"}
    side, channels = output_shape(kept["backbone"], kept["stage"], kept["size"])
    return kept | {
        "family": "resnet",
        "decode": "reduced" if described["preprocessing"].startswith("reduced") else "full",
        "pixel_rules": 1,
        "resampling": "bilinear",
        "mean": IMAGENET_MEAN,
        "spread": IMAGENET_SPREAD,
        "channels": channels,
        "grid": (side, side),
    }
