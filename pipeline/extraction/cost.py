"""What filling a store will take, known before any weights are downloaded."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from pipeline.encoders.accelerate.dataflow import Dataflow
from pipeline.encoders.checkpoint import WEIGHTS, Checkpoint, is_checkpoint
from pipeline.encoders.encoder import auto_precision, native_precision
from pipeline.encoders.pretrained import adapter_of, dry_run
from pipeline.encoders.resnet.layout import Place, end_of
from pipeline.encoders.resnet.network import Backbone
from pipeline.encoders.resnet.weights import load_weights
from pipeline.encoders.spec import Extraction
from pipeline.extraction import plan
from pipeline.extraction.request import checked
from pipeline.priors import prior_class
from pipeline.runs.folder import open_run
from pipeline.store.folder import Folder, open_folder
from pipeline.store.reader import stored_weights
from pipeline.system.tensors import DamagedFileError, Tensors


class Cost(NamedTuple):
    download: int  # bytes that are not here yet
    picture: float  # GFLOP, the prior's included
    question: float = 0.0
    text: float = 0.0  # a word or an answer
    spec: Extraction | None = None  # of any network but torchvision's ResNets

    def precision(self, device: torch.device, asked: str | None) -> str | None:
        """None is the device's own floating point."""
        if self.spec is None:
            return None
        wanted = replace(self.spec, precision=asked or auto_precision(device, self.spec))
        return native_precision(wanted, device)


def cost_of(
    features: str, backbone: str | None = None, weights: str | None = None, like: Path | None = None
) -> Cost:
    """Of `extract` with these options. It refuses a checkpoint as that would."""
    store, options = open_folder(features), checked({"backbone": backbone, "weights": weights})
    if like is not None:
        layout, tensors, _ = plan.plan_like(open_run(like), store)
        assert isinstance(layout.identity, Extraction)
        return _of_kept(layout.identity, tensors)
    made = plan.made_with(store)
    if (request := plan.resnet_request(options, None, made)) is not None:
        fetched = made is None and is_checkpoint(request.weights)
        if made is None and not fetched:
            load_weights(request.backbone, request.weights, request.stage)  # for its refusals
        download = Checkpoint(request.weights).download_bytes(WEIGHTS) if fetched else 0
        cut = end_of(request.backbone, request.stage)
        return Cost(download, _resnet_gflop(request.backbone, cut, request.size))
    source, size, own = plan.pretrained_source(options, made)
    if own is not None and (tensors := _sound(store, own)):
        return _of_kept(own, tensors)
    described = plan.described(source, size, backbone)
    return _with_prior(described.spec, described.download_bytes, described.flop)


def _sound(store: Folder, spec: Extraction) -> Tensors:
    with suppress(DamagedFileError):
        return stored_weights(store, spec)
    return {}


def _of_kept(spec: Extraction, weights: Tensors) -> Cost:
    if spec.is_cut:
        return Cost(0, _resnet_gflop(spec.backbone, spec.cut, spec.size))
    return _with_prior(spec, 0, dry_run(adapter_of(spec, weights)).flop)


def _with_prior(spec: Extraction, download: int, flop: int) -> Cost:
    prior, gflop = prior_class(spec), flop / 1e9
    shares = (1 + prior.picture_share, prior.question_share, prior.text_share)
    picture, question, text = (share * gflop for share in shares)
    return Cost(download, picture, question, text, spec)


def _resnet_gflop(architecture: str, cut: Place, size: int) -> float:
    network = Backbone(architecture, load_weights(architecture, "random"), None, cut, {})
    return Dataflow(network, lambda: network(torch.zeros(1, size, size, 3))).flop / 1e9
