"""Bringing a store up to date with a folder of images."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from extract.scan import Failure, Found, content_key, identify, printable, reconcile
from pipeline.backbone.encoder import Encoder
from pipeline.console import Progress, human_bytes, say
from pipeline.errors import PipelineError, examples
from pipeline.images import BadImageError, decode, read_image, resized
from pipeline.store.coding import Coded, encode
from pipeline.store.identity import Extraction
from pipeline.store.layout import WEIGHTS, Layout, row_bytes
from pipeline.store.reader import checked_weights
from pipeline.store.writer import StoreWriter, writing
from pipeline.tensors import Tensors, save_tensors
from pipeline.threads import map_ahead

# Images of 224 px in one batch. A CPU is fastest while a batch's maps stay in its cache.
CPU_BATCH, GPU_BATCH = 4, 32
MAX_GPU_THREADS = 16
TYPICAL_COMPRESSION = 0.55  # on photos: 0.46 for ResNet-50's stage 3, 0.6 for its stage 4

Job = tuple[str, str, Path]  # key, name, path


@dataclass(frozen=True)
class Outcome:
    extracted: int
    skipped: int
    failed: list[Failure]


def extract_folder(
    found: Found, store: Path, layout: Layout, weights: Tensors, device: torch.device
) -> Outcome:
    """Compute the images that are new, changed or lost to damage, and no others."""
    identity = layout.identity
    assert isinstance(identity, Extraction)
    images, files, failed = found
    with writing(store, layout) as writer:
        try:
            checked_weights(store / WEIGHTS, identity.weights, "")
        except PipelineError:
            save_tensors(store / WEIGHTS, weights)
        origin, threads = printable(images.resolve()), torch.get_num_threads()
        entries, unread = identify(files, origin, writer.index, threads)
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
        jobs = list({key: (key, name, files[name]) for name, key in new.items()}.values())
        reasons: Mapping[str, str] = {}
        if jobs:
            _state_disk(store, identity, len(jobs), len(entries) - len(new))
            reasons = _compute(jobs, Encoder(identity, weights, device), identity, writer)
        undecoded = [Failure(name, reasons[key]) for name, key in new.items() if key in reasons]
        writer.forget([name for name, _ in undecoded])
    failed = sorted(failed + unread + undecoded)
    return Outcome(len(new) - len(undecoded), len(entries) - len(new), failed)


def _state_disk(store: Path, identity: Extraction, count: int, done: int) -> None:
    most = count * row_bytes(identity)
    typical, free = most * TYPICAL_COMPRESSION, shutil.disk_usage(store).free
    need = f"about {human_bytes(typical)} of disk (at most {human_bytes(most)})"
    if free < typical / 2:
        raise PipelineError(
            f"{count:,} images need {need}, and only {human_bytes(free)} is free at {store}. "
            "Free some space, or choose another --features path."
        )
    side, _ = identity.grid
    say(
        f"Extracting {count:,} images ({done:,} already done): {identity.backbone} stage "
        f"{identity.stage} at {identity.size} px, {side}×{side}×{identity.channels}, "
        f"{identity.precision}.\nThey need {need}; {human_bytes(free)} is free."
    )


def _compute(
    jobs: Sequence[Job], encoder: Encoder, identity: Extraction, writer: StoreWriter
) -> dict[str, str]:
    """Add the jobs to the store. Return the reason for each key that failed."""
    reasons: dict[str, str] = {}

    def run(batch: Sequence[Job]) -> tuple[list[Job], Coded | None]:
        torch.set_num_threads(1)
        decoded, pixels = [], []
        for key, name, path in batch:
            try:
                content = read_image(path)
                if content_key(content) != key:
                    raise BadImageError("changed while being extracted; run the command again")
                pixels.append(resized(decode(content), identity.size))
                decoded.append((key, name, path))
            except BadImageError as error:
                reasons[key] = str(error)
        if not decoded:
            return [], None
        return decoded, encode(encoder(np.stack(pixels)), identity.storage).to("cpu")

    # Each thread takes a batch from file to codes on one core. That overlaps decoding with the
    # network, and no core waits for another at the end of each layer.
    cores, on_gpu = torch.get_num_threads(), encoder.device.type == "cuda"
    threads = min(cores, MAX_GPU_THREADS) if on_gpu else cores
    size = int((GPU_BATCH if on_gpu else CPU_BATCH) * (224 / identity.size) ** 2)
    size = max(1, min(size, 64, -(-len(jobs) // threads)))
    batches = [jobs[i : i + size] for i in range(0, len(jobs), size)]
    start = time.perf_counter()
    try:
        with (
            Progress("Extracting", len(jobs), "images") as progress,
            closing(map_ahead(run, batches, threads, 2 * threads)) as results,
        ):
            for batch, (decoded, coded) in zip(batches, results, strict=True):
                if coded is not None:
                    _check_finite(decoded, coded)
                    writer.add([key for key, _, _ in decoded], coded)
                progress.advance(len(batch))
    finally:
        torch.set_num_threads(cores)
    writer.flush()
    seconds = time.perf_counter() - start
    say(f"Took {seconds:.1f} s ({len(jobs) / seconds:.1f} images/s).")
    return reasons


def _check_finite(jobs: Sequence[Job], coded: Coded) -> None:
    if bad := [job[1] for job, ok in zip(jobs, coded.finite().tolist(), strict=True) if not ok]:
        raise PipelineError(
            f"The features of {examples(bad)} are not finite, so extraction stopped; finished "
            "shards are kept. Check the weights, or extract into a new store with "
            "--precision fp32 and --storage uint8."
        )
