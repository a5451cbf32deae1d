"""From a user's options to the spec and the weights of a store."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from pipeline.encoders import migrations
from pipeline.encoders.checkpoint import WEIGHTS
from pipeline.encoders.defaults import DEFAULT_SOURCES, NAMED
from pipeline.encoders.pretrained import (
    Pretrained,
    adapter_of,
    is_library_checkpoint,
)
from pipeline.encoders.resnet.int8 import weight_bits
from pipeline.encoders.resnet.layout import Place, end_of, output_shape, parse_blocks
from pipeline.encoders.resnet.published import own_size, preprocessing, resnet_in
from pipeline.encoders.resnet.weights import load_weights, through
from pipeline.encoders.spec import Extraction
from pipeline.errors import OtherStoreError, PipelineError, differences
from pipeline.extraction.calibration import calibration_for
from pipeline.extraction.request import Handling, Request
from pipeline.pictures.listing import Listing
from pipeline.pictures.sources import file_stamp
from pipeline.runs.folder import TEXT, Run, SavedModel
from pipeline.runs.weights import attention_weights, backbone_weights
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout, holds_features, read_layout
from pipeline.store.reader import stored_text, stored_weights
from pipeline.system.files import printable
from pipeline.system.hashes import content_key
from pipeline.system.hub import cached_revision
from pipeline.system.tensors import DamagedFileError, Tensors, quick_hash, tensors_hash

Auto = Callable[[Extraction], str]  # what precision `auto` means where the work is done


class Plan(NamedTuple):
    layout: Layout
    weights: Tensors
    text: Tensors


def made_with(store: Folder) -> Extraction | None:
    """The spec that binds whatever is added to a store."""
    layout = read_layout(store) if holds_features(store) else None
    if layout is None or not isinstance(layout.identity, Extraction):
        return None
    return structs.replace(layout.identity, weights_source=layout.weights_source)


def plan_store(
    request: Request,
    found: Listing,
    store: Folder,
    auto: Auto,
    weights: Tensors | None = None,
    cut: Place | None = None,
    attention: str | None = None,
    like: Extraction | None = None,
) -> tuple[Layout, Tensors]:
    """A ResNet's, with the weights before the cut (the end of the stage by default).

    A new store takes its pixels as `like`, if that is given.
    """
    made, source = made_with(store), request.weights
    cut = cut or end_of(request.backbone, request.stage)
    same = made and (made.backbone, made.cut, made.attention) == (request.backbone, cut, None)
    if weights is None and made and same and _is_own(made, source):
        with suppress(PipelineError):
            weights = stored_weights(store, made)
    weights = through(weights or load_weights(request.backbone, source, request.stage), cut)
    side, channels = output_shape(request.backbone, cut[0], request.size)
    spec = Extraction(
        backbone=request.backbone,
        weights=tensors_hash(weights),
        stage=cut[0],
        block=cut[1],
        attention=attention,
        size=request.size,
        channels=channels,
        grid=(side, side),
        weights_source=printable(source),
        weights_revision=cached_revision(source, WEIGHTS),
    )
    earlier = made if made and made.weights == spec.weights else like
    resampling, mean, spread = (
        (earlier.resampling, earlier.mean, earlier.spread) if earlier else preprocessing(source)
    )
    spec = structs.replace(spec, resampling=resampling, mean=mean, spread=spread)
    spec = _handled(spec, request, made, auto, like)
    if spec.precision == "int8":
        if attention:
            raise PipelineError("Self-attention has no int8 form. Leave --precision int8 out.")
        if made and made.calibration:  # once, so that later images are coded as the first were
            spec = structs.replace(spec, calibration=made.calibration, config=made.config)
        else:
            calibration = calibration_for(found, spec, weights)
            spec = structs.replace(spec, calibration=calibration, config=weight_bits())
    return Layout.new(spec, spec.weights_source), weights


def plan_for(
    options: dict[str, Any], preset: str | None, found: Listing, store: Folder, auto: Auto
) -> Plan:
    """Where no option names an encoder, an existing store's own is meant."""
    made = made_with(store)
    if made and preset is None and not options.keys() & {"backbone", "weights", "stage", "size"}:
        with suppress(DamagedFileError):
            spec = _handled(made, Handling.among(options), made, auto)
            tensors = stored_weights(store, made), stored_text(store, made)
            return Plan(Layout.new(spec, made.weights_source), *tensors)
        options = options | _options_of(made, store)  # a damaged copy is mended from the source
    if (request := resnet_request(options, preset, made)) is not None:
        return Plan(*plan_store(request, found, store, auto), {})
    named = options.get("backbone") or f"'{options['weights']}'"
    ignored = {"stage": options.get("stage"), "preset": preset}
    refuse_ignored(ignored, f"{named} is none of torchvision's ResNets")
    return _plan_pretrained(options, store, auto)


def _options_of(made: Extraction, store: Folder) -> dict[str, Any]:
    if made.attention or made.weights_source is None:
        option = "--attention" if made.attention else "--like"
        raise PipelineError(
            f"The weights in {store} are missing or damaged. Add {option} RUN, with the run that "
            "they came from, to mend them."
        )
    cut = {"backbone": made.backbone, "stage": made.stage} if made.is_cut else {}
    return cut | {"weights": made.weights_source, "size": made.size}


def refuse_ignored(options: dict[str, Any], reason: str) -> None:
    if names := [f"--{name}" for name, value in options.items() if value is not None]:
        raise PipelineError(f"{reason}, so {' and '.join(names)} would be ignored. Leave it out.")


def resnet_request(
    options: dict[str, Any], preset: str | None, made: Extraction | None
) -> Request | None:
    """None if the encoder is not one of torchvision's ResNets, which alone can be cut."""
    backbone, source = options.get("backbone"), options.get("weights")
    if backbone is None and source is not None:
        if made and made.weights_source == printable(source):
            if not made.is_cut:
                return None
            backbone = made.backbone
        elif not (backbone := resnet_in(source)) and is_library_checkpoint(source):
            return None
    if backbone in NAMED:
        return None
    if source is not None and preset is None and options.get("size") is None:
        options = options | {"size": made.size if made else own_size(source)}
    return Request.of(options | {"backbone": backbone}, preset)


def pretrained_source(
    options: dict[str, Any], made: Extraction | None
) -> tuple[str, int | None, Extraction | None]:
    """The checkpoint, the size, and the store's spec if its own copy of the weights serves."""
    backbone = options.get("backbone")
    same = made if made and not made.is_cut and backbone in (None, made.backbone) else None
    source = (
        options.get("weights")
        or (same and same.weights_source)
        or DEFAULT_SOURCES.get(backbone or "")
    )
    if source is None:
        raise PipelineError(f"{backbone} has no default checkpoint. Name one with --weights.")
    if same is None:
        return source, options.get("size"), None
    size = options.get("size") or same.size
    serves = size == same.size and ("weights" not in options or _is_own(same, source))
    return source, size, same if serves else None


def described(source: str, size: int | None, backbone: str | None) -> Pretrained:
    found = Pretrained(source, size)
    if backbone not in (None, found.spec.backbone):
        raise PipelineError(
            f"'{source}' is a {found.spec.backbone} checkpoint, not {backbone}. Give it as "
            f"--weights alone, or give a {backbone} checkpoint in its place."
        )
    return found


def _plan_pretrained(options: dict[str, Any], store: Folder, auto: Auto) -> Plan:
    """A store of this backbone supplies the weights and the size, if they are not given."""
    made = made_with(store)
    source, size, own = pretrained_source(options, made)

    def plan(spec: Extraction, vision: Tensors, text: Tensors) -> Plan:
        spec = _handled(spec, Handling.among(options), made, auto)
        return Plan(Layout.new(spec, printable(source)), vision, text)

    if own is not None:
        with suppress(PipelineError):  # a damaged copy is mended from the source
            return plan(own, stored_weights(store, own), stored_text(store, own))
        if own.weights_revision and own.weights_source == source:  # the Hub may have moved on
            source = f"{source.partition('@')[0]}@{own.weights_revision}"
    spec, vision, text = described(source, size, options.get("backbone")).read()
    if made and migrations.is_released(made):
        try:
            kept = stored_weights(store, made), stored_text(store, made)
        except DamagedFileError as error:
            raise OtherStoreError(
                f"The weights in {store} are damaged, and are in release 0.3.0's layout, which is "
                "no longer written. Use --like with a run that was trained on it, or extract into "
                "a new --features path."
            ) from error
        if migrations.same_checkpoint(made, kept, spec, adapter_of(spec, vision, text)):
            return plan(made, *kept)
    return plan(structs.replace(spec, weights_stamp=_stamp(source)), vision, text)


def plan_like(saved: SavedModel[Run], store: Folder) -> Plan:
    """A store that a run can be scored on, from the run alone."""
    run, spec = saved.first, saved.first.manifest.identity
    if not isinstance(spec, Extraction):
        raise PipelineError(
            f"{run.path} was trained on imported features, so it has no encoder. Make the features "
            "as those were made, and use `pipeline import`."
        )
    if any(member.manifest.identity != spec for member in saved.members):
        each = {one.store: str(one.path) for one in saved.members if one.manifest.model.image}
        folders = " and ".join(each.values())
        raise PipelineError(f"{saved.path} has several encoders. Give --like each of {folders}.")
    weights = backbone_weights(run)
    if run.manifest.tuning is not None:  # it holds the blocks after the cut too
        weights = through(weights, spec.cut)
    made = made_with(store)
    text = run.tensors(TEXT)[0] if run.has(TEXT) else {}  # a run with no prior keeps none
    if made and not text:
        text = stored_text(store, made)
    span = spec.range or (made and made.range)
    spec = structs.replace(spec, text=quick_hash(text) if text else None, range=span)
    spec = structs.replace(spec, window=spec.window or (made and made.window))
    return Plan(Layout.new(spec, spec.weights_source), weights, text)


def plan_tuned_store(
    options: dict[str, Any],
    preset_name: str | None,
    run: Run,
    found: Listing,
    store: Folder,
    auto: Auto,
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
    fixed: dict[str, Any] = {"backbone": cached.backbone, "weights": tuning.weights_source}
    fixed |= {"size": cached.size, "decode": cached.decode}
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
    return plan_store(request, found, store, auto, weights, None, tuning.blocks, cached)


def _handled(
    spec: Extraction,
    asked: Handling,
    made: Extraction | None,
    auto: Auto,
    like: Extraction | None = None,
) -> Extraction:
    """What is not asked for is as the store was made."""
    usual = made or like or spec
    if asked.range and usual.pixel_rules == 1:
        raise OtherStoreError(
            "These features began in an earlier release, which scales each deep picture by its own "
            "values. For --range, extract anew into another --features path."
        )
    precision = asked.precision
    if precision == "auto":
        precision = made.precision if made else auto(spec)
    return structs.replace(
        spec,
        precision=precision,
        storage=asked.storage or (made or spec).storage,
        decode=asked.decode or usual.decode,
        pixel_rules=usual.pixel_rules,
        range=asked.range or usual.range,
        window="range" if asked.range else usual.window,
    )


def _is_own(made: Extraction, source: str) -> bool:
    """Whether the store's copy serves for these weights, which spares the network and imports."""
    if made.weights_source != printable(source):
        return False
    stamp = _stamp(source)
    return stamp is None or stamp == made.weights_stamp


def _stamp(source: str) -> str | None:
    """The sizes and times of a checkpoint's files. None for one that is not on this disk."""
    if not (path := Path(source).expanduser()).exists():
        return None
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    stamps = [file_stamp(file) for file in files]
    return content_key(repr(stamps).encode())
