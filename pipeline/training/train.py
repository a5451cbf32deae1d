"""`train` and `finetune`, from their options to their result."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from pipeline.cli.options import DEFAULT_STORE
from pipeline.encoders.resnet.layout import before, format_blocks, parse_blocks
from pipeline.encoders.resnet.weights import load_weights
from pipeline.encoders.spec import Extraction, describe
from pipeline.errors import PipelineError, differences
from pipeline.extraction.plan import Request, auto_precision, plan_store
from pipeline.extraction.scan import find_images, report_failures
from pipeline.extraction.update import extract_folder
from pipeline.presets import preset
from pipeline.questions.discovery import find_data
from pipeline.runs.folder import CACHE, Run, Tuning, is_run
from pipeline.runs.weights import backbone_weights
from pipeline.settings import DEFAULTS, AttentionSettings
from pipeline.store.folder import open_folder
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say
from pipeline.system.devices import has_bf16
from pipeline.system.files import locked
from pipeline.system.tensors import Tensors
from pipeline.training import start as preparation
from pipeline.training.attention_report import describe_attention
from pipeline.training.distributed import Ranks
from pipeline.training.loop import Trainer
from pipeline.training.start import Inputs, Questions


def train_run(
    path: Path, requested: dict[str, Any], data: Path | None, features: str | None, ranks: Ranks
) -> dict[str, Any]:
    if misplaced := [key for key in AttentionSettings.__struct_fields__ if key in requested]:
        raise PipelineError(
            f"The setting '{misplaced[0]}' puts self-attention inside the ResNet. Use this preset "
            "or setting with `pipeline finetune --images DIR`."
        )
    preparation.check_settings(path, requested, None)
    store = FeatureStore.open(features or (Run(path).store if is_run(path) else DEFAULT_STORE))
    questions = _questions(path, requested, data, store.folders())
    return _train(path, requested, Inputs.match(questions, store), None, store.weights, ranks)


def note_other_features(path: Path, preset_name: str) -> None:
    """A preset sets the model. Whether the store is the paper's too was decided by `extract`."""
    has, paper = describe(Run(path).manifest.identity), preset(preset_name).features
    if has["source"] == "extraction" and (changed := differences(has, has | paper)):
        say(f"These features are not the paper's (see extract --preset {preset_name}):{changed}")


def finetune_run(
    path: Path,
    requested: dict[str, Any],
    data: Path | None,
    images: Path,
    request: Request,
    ranks: Ranks,
) -> dict[str, Any]:
    """Cache what precedes the first block with self-attention, and train on that."""
    blocks = parse_blocks(requested.get("blocks", DEFAULTS["blocks"]), request.backbone)
    if blocks[-1][0] > request.stage:
        raise PipelineError(
            f"Self-attention in stage {blocks[-1][0]} lies after the features' stage, "
            f"{request.stage}. Add --stage {blocks[-1][0]}."
        )
    if not requested.get("image", True):
        raise PipelineError("With image=false there is nothing to fine-tune. Use `pipeline train`.")
    implied = {"model": "updown"} | ({"precision": "fp32"} if request.precision == "fp32" else {})
    requested = implied | requested | {"blocks": format_blocks(blocks)}
    chosen = requested | {"stage": request.stage, "weights_source": request.weights}
    tuning = msgspec.convert(chosen, Tuning)
    requested = {k: v for k, v in requested.items() if k not in Tuning.__struct_fields__}
    preparation.check_settings(path, requested, tuning)
    found = find_images(images)
    questions = _questions(path, requested, data, [images])
    weights = _resnet(path, request)

    def fill_cache() -> None:
        cut = before(request.backbone, blocks[0])
        cache, auto = open_folder(path / CACHE), partial(auto_precision, ranks.device)
        layout, kept = plan_store(request, found, cache, auto, weights, cut)
        # A bad image stops the training only if a question asks about it.
        report_failures(extract_folder(found, cache, layout, kept, ranks.device).failed)

    ranks.on_leader(fill_cache)
    inputs = Inputs.match(questions, FeatureStore(path / CACHE))
    return _train(path, requested, inputs, tuning, lambda: weights, ranks)


def _resnet(path: Path, request: Request) -> Tensors:
    """A run's own copy serves for a published name, so continuing needs no network."""
    if is_run(path) and isinstance(identity := Run(path).manifest.identity, Extraction):
        has = {"backbone": identity.backbone, "size": identity.size}
        if changed := differences(has, {"backbone": request.backbone, "size": request.size}):
            raise preparation.other_settings(path, changed)
        if not Path(request.weights).expanduser().exists():
            return backbone_weights(Run(path))
    return load_weights(request.backbone, request.weights)


def _questions(
    path: Path, requested: dict[str, Any], data: Path | None, images: list[Path]
) -> Questions:
    data = Run(path).data_unless(data) if is_run(path) else data
    return Questions.read(find_data(data, images), requested.get("splits", DEFAULTS["splits"]))


def _train(
    path: Path,
    requested: dict[str, Any],
    inputs: Inputs,
    tuning: Tuning | None,
    backbone: Callable[[], Tensors],
    ranks: Ranks,
) -> dict[str, Any]:
    native = "bf16" if has_bf16(ranks.device) else "fp32"
    if requested.get("precision") == "bf16" != native:
        say("This device has no native bfloat16, so the arithmetic is float32.")
    with ExitStack() as stack:

        def open_run() -> None:
            stack.enter_context(locked(path))
            preparation.check_settings(path, requested, tuning)  # again, now that it cannot change
            if is_run(path):
                preparation.resume(path, requested, inputs)
            else:
                preparation.start(path, requested, native, inputs, tuning, backbone())

        ranks.on_leader(open_run)
        trainer = Trainer(Run(path), inputs, ranks)
        position = trainer.train()
    result = {"run": str(path), "epochs": position.history, "best_epoch": position.best_epoch}
    if tuning is not None and ranks.leads:
        with torch.no_grad():
            result |= describe_attention(trainer)
    return result
