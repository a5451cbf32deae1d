"""The libraries that build networks, and from a checkpoint's name to its spec, cost and tensors."""

import math

import torch
from msgspec import structs
from PIL.Image import Resampling
from torch import Tensor

from pipeline.encoders import migrations
from pipeline.encoders.accelerate.dataflow import Dataflow
from pipeline.encoders.checkpoint import (
    CONFIG,
    WEIGHTS,
    Checkpoint,
    NoWeightsError,
    compact,
    is_checkpoint,
)
from pipeline.encoders.interface import Adapter
from pipeline.encoders.libraries.open_clip import OpenClip
from pipeline.encoders.libraries.timm import Timm
from pipeline.encoders.libraries.transformers.adapter import Transformers
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.system.console import doing
from pipeline.system.files import printable
from pipeline.system.tensors import Tensors, quick_hash

# By a spec's `family`. A checkpoint in several layouts goes to the first.
ADAPTERS: dict[str, type[Adapter]] = {
    "timm": Timm,
    "transformers": Transformers,
    "open_clip": OpenClip,
}
MOST_LOCATIONS = 128 * 128


def adapter_of(spec: Extraction, vision: Tensors, text: Tensors | None = None) -> Adapter:
    if migrations.is_released(spec):
        return migrations.checkpoint(spec, vision, text or {})
    if spec.family not in ADAPTERS:
        raise PipelineError(f"This release has no '{spec.family}' encoders. Upgrade vqa-pipeline.")
    return ADAPTERS[spec.family](spec.config, spec.size, vision, text or {})


def blank_picture(size: int) -> Tensor:
    """Laid out in memory as decoded pictures are."""
    return torch.zeros(1, size, size, 3).permute(0, 3, 1, 2)


def dry_run(adapter: Adapter) -> Dataflow:
    """One picture through the image tower, for the shapes and the work."""
    module, run = adapter.image_tower()
    return Dataflow(module.eval(), lambda: run(blank_picture(adapter.size)))


def is_library_checkpoint(source: str) -> bool:
    """As against bare tensors, which can only be a ResNet's."""
    if not is_checkpoint(source):
        return False
    checkpoint = Checkpoint(source)
    return any(kind.recognises(checkpoint) for kind in ADAPTERS.values()) or not checkpoint.has(
        WEIGHTS
    )


class Pretrained:
    """A checkpoint that is known to run, and what it costs, before its weights are downloaded."""

    def __init__(self, source: str, size: int | None = None) -> None:
        self._checkpoint = checkpoint = Checkpoint(source)
        family, self.download_bytes = _choose(checkpoint)
        resized = f"It may not take pictures of {size} px: leave --size out." if size else ""
        with checkpoint.understood(resized or "Choose another checkpoint."):
            described = ADAPTERS[family].describe(checkpoint, size)
            if (
                not math.isfinite(sum(described.mean + described.spread))
                or min(described.spread) <= 0
                or described.resampling.upper() not in Resampling.__members__
            ):
                raise ValueError(f"pictures cannot be prepared by {described[3:]}")
            self._adapter = ADAPTERS[family](described.config, described.size)
            flow = dry_run(self._adapter)
            _, height, width, channels = flow.result.maps.shape
            if height * width > MOST_LOCATIONS:
                raise ValueError(f"it gives {height}×{width} locations, of 128×128 at most")
        self.flop = flow.flop  # for one picture
        self.spec = Extraction(
            family=family,
            weights="",
            channels=channels,
            grid=(height, width),
            extra=flow.result.prefix.shape[1],
            weights_source=printable(source),
            weights_revision=checkpoint.revision,
            **described._asdict(),
        )

    @doing("Reading the encoder's weights")
    def read(self) -> tuple[Extraction, Tensors, Tensors]:
        """The whole spec, the tensors that make the features, and those of any text side."""
        adapter = self._adapter
        with self._checkpoint.understood():
            adapter.read(self._checkpoint)
            if not adapter.vision:
                raise ValueError("it has no tensors for pictures")
            vision, text = compact(adapter.vision), compact(adapter.text)
            adapter.image_tower()  # refuses tensors that do not fit
        hashes = {"weights": quick_hash(vision), "text": quick_hash(text) if text else None}
        return structs.replace(self.spec, config=adapter.config, **hashes), vision, text


def _choose(checkpoint: Checkpoint) -> tuple[str, int]:
    """The library, and the bytes that are still to be downloaded."""
    refusals = []
    for family, kind in ADAPTERS.items():
        if kind.recognises(checkpoint):
            try:
                return family, checkpoint.download_bytes(*kind.weight_files)
            except NoWeightsError as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
    raise PipelineError(
        f"'{checkpoint.name}' has no {CONFIG} that names a model ({', '.join(ADAPTERS)}). Check "
        "the name, or give a folder that one of those libraries saved."
    )
