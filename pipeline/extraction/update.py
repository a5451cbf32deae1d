"""Bringing a store up to date with a folder of images."""

import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, examples
from pipeline.extraction.compute import compute_here
from pipeline.extraction.decoding import Job
from pipeline.extraction.scan import Failure, Listing, identify, printable, reconcile
from pipeline.store.folder import Folder
from pipeline.store.layout import WEIGHTS, Layout, row_bytes
from pipeline.store.reader import stored_weights
from pipeline.store.writer import writing
from pipeline.system.console import Progress, human_bytes, say
from pipeline.system.tensors import Tensors, serialize

if TYPE_CHECKING:
    from pipeline.extraction.cluster import Cluster

TYPICAL_COMPRESSION = 0.55  # on photos: 0.46 for ResNet-50's stage 3, 0.6 for its stage 4


@dataclass(frozen=True)
class Outcome:
    extracted: int
    skipped: int
    failed: list[Failure]
    seconds: float  # of computing and writing, without the start-up


def extract_folder(
    found: Listing,
    store: Folder,
    layout: Layout,
    weights: Tensors,
    device: torch.device,
    cluster: "Cluster | None" = None,
) -> Outcome:
    """Compute the images that are new, changed or lost to damage, and no others."""
    identity = layout.identity
    assert isinstance(identity, Extraction)
    with writing(store, layout) as writer:
        try:
            stored_weights(store, identity)
        except PipelineError:
            store.write(WEIGHTS, serialize(weights))
        origin, threads = printable(found.folder.resolve()), torch.get_num_threads()
        entries, unread = identify(found.files, origin, writer.index, threads)
        updates = reconcile(entries, writer.index, writer.keys)
        edited = [
            name
            for name, entry in updates.items()
            if (known := writer.index.get(name)) and known.key != entry.key
        ]
        if edited:
            say(f"{len(edited):,} images have changed since the last run: {examples(edited)}.")
        writer.name(updates)
        new = {name: entry.key for name, entry in entries.items() if entry.key not in writer.keys}
        one_name = {key: name for name, key in new.items()}  # copies share a row
        jobs = [Job(key, name, str(found.files[name].absolute())) for key, name in one_name.items()]
        reasons, seconds = dict[str, str](), 0.0
        if jobs:
            _announce(store, identity, len(jobs), len(entries) - len(new))
            compute = (
                cluster.compute
                if cluster
                else partial(compute_here, Encoder(identity, weights, device))
            )
            began = time.perf_counter()
            with Progress("Extracting", len(jobs), "images") as progress:
                reasons = compute(jobs, writer, progress)
            seconds = time.perf_counter() - began
            say(f"Took {seconds:.1f} s ({len(jobs) / seconds:.1f} images/s).")
        undecoded = [Failure(name, reasons[key]) for name, key in new.items() if key in reasons]
        writer.forget([name for name, _ in undecoded])
    failed = sorted(found.failed + unread + undecoded)
    return Outcome(len(new) - len(undecoded), len(entries) - len(new), failed, seconds)


def _announce(store: Folder, identity: Extraction, count: int, done: int) -> None:
    most = count * row_bytes(identity)
    typical, free = most * TYPICAL_COMPRESSION, store.free_bytes()
    need = f"about {human_bytes(typical)} of disk (at most {human_bytes(most)})"
    need += "" if free is None else f", and {human_bytes(free)} is free"
    if free is not None and free < typical / 2:
        raise PipelineError(
            f"{count:,} images need {need} at {store}. Free some space, or choose another "
            "--features path."
        )
    side, _ = identity.grid
    say(
        f"Extracting {count:,} images ({done:,} already done): {identity.backbone} stage "
        f"{identity.stage} at {identity.size} px, {side}×{side}×{identity.channels}, "
        f"{identity.precision}.\nThey need {need}."
    )
