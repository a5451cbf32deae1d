"""From a user's backbone options to the identity and weights of a store."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from pipeline.encoders.resnet.layout import Place, end_of, output_shape, parse_blocks
from pipeline.encoders.resnet.weights import default_source, load_weights, through
from pipeline.encoders.spec import PIXEL_RULES, Extraction
from pipeline.errors import PipelineError, differences
from pipeline.extraction.calibration import calibration_for
from pipeline.extraction.scan import Listing
from pipeline.presets import preset
from pipeline.runs.folder import Run
from pipeline.runs.weights import attention_weights, backbone_weights
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout, is_store, read_layout
from pipeline.store.reader import stored_weights
from pipeline.system.devices import has_bf16
from pipeline.system.tensors import Tensors, tensors_hash

DEFAULTS = {"backbone": "resnet50", "stage": 3, "size": 224, "precision": "auto"}


@dataclass(frozen=True)
class Request:
    backbone: str
    weights: str
    stage: int
    size: int
    precision: str
    storage: str = "uint8"
    decode: str | None = None  # None: as the store was made

    @classmethod
    def of(cls, options: dict[str, Any], preset_name: str | None) -> "Request":
        """Options that are not None override the preset, which overrides the defaults."""
        values: dict[str, Any] = DEFAULTS | (preset(preset_name).features if preset_name else {})
        values |= {key: value for key, value in options.items() if value is not None}
        values.setdefault("weights", default_source(values["backbone"]))
        end_of(values["backbone"], values["stage"])  # refuses an unknown backbone
        return cls(**values)


def auto_precision(device: torch.device) -> str:
    # float16 has three more bits than bfloat16, and a ResNet's values fit its range.
    return "fp16" if device.type == "cuda" else "bf16" if has_bf16(device) else "fp32"


def plan_store(
    request: Request,
    found: Listing,
    store: Folder,
    auto: Callable[[], str],
    weights: Tensors | None = None,
    cut: Place | None = None,
    attention: str | None = None,
) -> tuple[Layout, Tensors]:
    """Resolve `auto`, and find the weights before the cut (the end of the stage by default)."""
    existing = read_layout(store) if is_store(store) else None
    made = existing.identity if existing and isinstance(existing.identity, Extraction) else None
    cut = cut or end_of(request.backbone, request.stage)
    precision: Any = request.precision
    if precision == "auto":
        precision = made.precision if made else auto()
    # A store's own copy serves for a published name, so adding to it needs no network.
    if (
        weights is None
        and existing
        and made
        and existing.weights_source == request.weights
        and (made.backbone, made.cut, made.attention) == (request.backbone, cut, None)
        and not Path(request.weights).expanduser().exists()
    ):
        with suppress(PipelineError):
            weights = stored_weights(store, made)
    weights = through(weights or load_weights(request.backbone, request.weights), cut)
    storage: Any = request.storage
    decode: Any = request.decode or (made.decode if made else "full")
    side, channels = output_shape(request.backbone, cut[0], request.size)
    identity = Extraction(
        backbone=request.backbone,
        weights=tensors_hash(weights),
        stage=cut[0],
        block=cut[1],
        attention=attention,
        size=request.size,
        decode=decode,
        pixel_rules=made.pixel_rules if made else PIXEL_RULES,
        channels=channels,
        grid=(side, side),
        storage=storage,
        precision=precision,
        weights_source=request.weights,
    )
    if precision == "int8":
        if attention:
            raise PipelineError("Self-attention has no int8 form. Leave --precision int8 out.")
        # A store is calibrated once, so that later images are coded as the first were.
        kept = made.calibration if made else None
        identity = structs.replace(
            identity, calibration=kept or calibration_for(found, identity, weights)
        )
    return Layout.new(identity, request.weights), weights


def plan_tuned_store(
    options: dict[str, Any],
    preset_name: str | None,
    run: Run,
    found: Listing,
    store: Folder,
    auto: Callable[[], str],
) -> tuple[Layout, Tensors]:
    """As `plan_store`, through the self-attention that a `finetune` run has learnt."""
    tuning, cached = run.manifest.tuning, run.manifest.identity
    if tuning is None or not isinstance(cached, Extraction):
        raise PipelineError(
            f"{run.path} has no self-attention. --attention takes a run of `pipeline finetune`."
        )
    if tuning.modulation != "none":
        raise PipelineError(
            f"{run.path} uses {tuning.modulation} modulation: its maps depend on the question, so "
            "there is nothing to cache per image. Use `pipeline eval` and `pipeline ask` on it, "
            "or fine-tune with --modulation none."
        )
    fixed = {"backbone": cached.backbone, "weights": tuning.weights_source, "size": cached.size}
    fixed["decode"] = cached.decode
    asked = {key: options[key] for key in fixed if options.get(key) is not None}
    if changed := differences(fixed, fixed | asked):
        raise PipelineError(
            f"--attention takes the network and its input from {run.path}:{changed}\n"
            "Leave those options out."
        )
    request = Request.of(options | fixed, preset_name)
    request = replace(request, stage=options.get("stage") or tuning.stage)
    if parse_blocks(tuning.blocks, cached.backbone)[-1][0] > request.stage:
        raise PipelineError(
            f"{run.path} has self-attention in blocks {tuning.blocks}, after the end of stage "
            f"{request.stage}. Leave --stage out."
        )
    weights = backbone_weights(run) | attention_weights(run)
    return plan_store(request, found, store, auto, weights, attention=tuning.blocks)
