"""`finetune`: caching what precedes the first block with self-attention, to train on that."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from pipeline.data.options import DataOptions
from pipeline.encoders.encoder import auto_precision
from pipeline.encoders.resnet.layout import before, format_blocks, parse_blocks
from pipeline.encoders.resnet.weights import load_weights
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, differences
from pipeline.extraction.plan import plan_store
from pipeline.extraction.request import Request
from pipeline.extraction.update import extract_folder, report_failures
from pipeline.pictures.listing import find_images
from pipeline.runs.folder import CACHE, Run
from pipeline.runs.manifest import Tuning
from pipeline.runs.weights import backbone_weights
from pipeline.settings import Asked, flat
from pipeline.store.folder import open_folder
from pipeline.store.reader import FeatureStore
from pipeline.system.tensors import Tensors
from pipeline.training import start
from pipeline.training.defaults import Facts, resolve
from pipeline.training.distributed import Ranks
from pipeline.training.start import Job
from pipeline.training.train import job_on


def check_tuning(path: Path, asked: Asked, request: Request) -> tuple[Asked, Tuning]:
    """All that can be refused before the cache is filled."""
    blocks = parse_blocks(asked.attention.blocks, request.backbone)
    if blocks[-1][0] > request.stage:
        raise PipelineError(
            f"Self-attention in stage {blocks[-1][0]} lies after the features' stage, "
            f"{request.stage}. Add --stage {blocks[-1][0]}."
        )
    if not asked.model.image:
        raise PipelineError("With image=false there is nothing to fine-tune. Use `pipeline train`.")
    implied = {"model": "updown"} | ({"precision": "fp32"} if request.precision == "fp32" else {})
    asked = Asked(implied) | Asked(asked.given, asked.loose)
    chosen = {"blocks": format_blocks(blocks), "stage": request.stage}
    described = flat(asked.attention) | chosen | {"weights_source": request.weights}
    tuning = msgspec.convert(described, Tuning)
    start.check_settings(path, asked, tuning)
    if start.existing(path) is None:
        resolve(asked, Facts(1, through_backbone=True))
    return asked, tuning


def tuning_job(
    path: Path, asked: Asked, options: DataOptions, images: Path, request: Request, ranks: Ranks
) -> Job:
    asked, tuning = check_tuning(path, asked, request)
    found, run = find_images(images), start.existing(path)
    data = options.find(run, [images])
    weights, like = _resnet(run, request), run and run.manifest.identity
    assert like is None or isinstance(like, Extraction)

    def fill_cache() -> None:
        cut = before(request.backbone, parse_blocks(tuning.blocks, request.backbone)[0])
        cache, auto = open_folder(path / CACHE), partial(auto_precision, ranks.device)
        layout, kept = plan_store(request, found, cache, auto, weights, cut, like=like)
        # A bad image stops the training only if a question asks about it.
        report_failures(extract_folder(found, cache, layout, kept, ranks.device).failed)

    ranks.on_leader(fill_cache)
    job = job_on(path, asked, data, FeatureStore(path / CACHE), options.skip_missing)
    return job._replace(tuning=tuning, resnet=weights)


def _resnet(run: Run | None, request: Request) -> Tensors:
    """A run's own copy serves, so that continuing needs no network, unless a file may be newer."""
    if run is not None and isinstance(identity := run.manifest.identity, Extraction):
        has = {"backbone": identity.backbone, "size": identity.size}
        if changed := differences(has, {"backbone": request.backbone, "size": request.size}):
            raise start.other_settings(run.path, changed)
        if not Path(request.weights).expanduser().exists():
            with suppress(PipelineError):
                return backbone_weights(run)
    return load_weights(request.backbone, request.weights, request.stage)
