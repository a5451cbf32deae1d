"""Bringing a store up to date with a folder of images."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING

import torch
from msgspec import structs

from pipeline.encoders.encoder import Encoder, native_precision
from pipeline.encoders.spec import Extraction, Range
from pipeline.errors import PipelineError, examples
from pipeline.extraction import naming
from pipeline.extraction.calibration import record_pixel_settings
from pipeline.extraction.compute import compute_here
from pipeline.extraction.plan import made_with
from pipeline.pictures.decoding import Job
from pipeline.pictures.listing import Failure, Listing
from pipeline.store.folder import Folder
from pipeline.store.layout import WEIGHTS, Layout, row_bytes
from pipeline.store.reader import damaged_weights
from pipeline.store.scan import Scanned, identify
from pipeline.store.writer import StoreWriter, writing
from pipeline.system.console import Progress, counted, human_bytes, say
from pipeline.system.files import printable
from pipeline.system.tensors import Tensors, save_tensors, serialize

if TYPE_CHECKING:
    from pipeline.extraction.cluster import Cluster

# On photos. ResNet-50's stage 3 gives 0.46 and its stage 4 0.6, since ReLU leaves many zeros.
RESNET_COMPRESSION = 0.55


@dataclass(frozen=True)
class Outcome:
    extracted: int
    skipped: int
    failed: list[Failure]
    seconds: float  # of computing and writing, without the start-up
    range: Range | None


def extract_folder(
    found: Listing,
    store: Folder,
    layout: Layout,
    weights: Tensors,
    device: torch.device,
    cluster: Cluster | None = None,
    text: Tensors | None = None,
) -> Outcome:
    """Compute the images that are new, changed or lost to damage, and no others."""
    spec, made = layout.identity, made_with(store)
    assert isinstance(spec, Extraction)
    # Any range or window agrees with a store that has none yet.
    span = None if made and made.awaits_range else spec.range
    window = None if made and made.window is None else spec.window
    layout = structs.replace(layout, identity=structs.replace(spec, range=span, window=window))
    with writing(store, layout) as writer:
        for name in damaged_weights(store, spec):
            tensors = weights if name == WEIGHTS else text or {}
            if store.local:  # with no copy in memory
                save_tensors(store.local / name, tensors)
            else:
                store.write(name, serialize(tensors))
        folder = PurePath(printable(found.folder.resolve()))
        named = naming.names_in(folder, writer.index)
        known = {path: writer.index[name] for path, name in named.items()}
        seen, unread = identify(found.files, known, spec.pixel_rules, found.scanned)
        new = {path: one.key for path, one in seen.items() if one.key not in writer.keys}
        one_path = {key: path for path, key in reversed(new.items())}  # copies share a row
        jobs = [Job(p, found.files[p], key) for p, key in new.items() if one_path[key] == p]
        spec = record_pixel_settings(
            spec, found.files, {j.name: seen[j.name] for j in jobs}, writer
        )
        names = _name(seen, folder, named, writer)
        reasons, seconds = dict[str, str](), 0.0
        if jobs:
            _announce(store, spec, len(jobs), len(seen) - len(new), None if cluster else device)
            compute = (
                partial(cluster.compute, spec)
                if cluster
                else partial(compute_here, Encoder(spec, weights, device))
            )
            began = time.perf_counter()
            with Progress("Extracting", len(jobs), "images") as progress:
                reasons = compute(jobs, writer, progress)
            seconds = time.perf_counter() - began
            say(f"Took {seconds:.1f} s ({len(jobs) / seconds:.1f} images/s).")
        bad = {
            path: reasons[one_path[key]] for path, key in new.items() if one_path[key] in reasons
        }
        writer.forget([names[path] for path in bad if names[path] in writer.index])
    failed = sorted(found.failed + unread + [Failure(*pair) for pair in bad.items()])
    return Outcome(len(new) - len(bad), len(seen) - len(new), failed, seconds, spec.range)


def report_failures(failed: Sequence[Failure]) -> None:
    for failure in failed:
        say(f"Failed: {failure.image}: {failure.reason}")
    if failed:
        say("The other images are kept. Replace or remove these, and repeat the command.")


def _name(
    seen: dict[str, Scanned], folder: PurePath, named: dict[str, str], writer: StoreWriter
) -> dict[str, str]:
    """Bring the index up to date. Return the name of each path."""
    index = writer.index
    entries, prefix = naming.place(seen, folder, named, index, writer.keys)
    names = {path: named.get(path) or prefix + path for path in seen}
    if prefix and (added := [name for name in entries if name not in index]):
        say(f"To tell them from another folder's, these images are named {examples(added, 2)}.")
    edited = [name for name, new in entries.items() if index.get(name, new).key != new.key]
    if edited:
        count = counted(len(edited), "image has", "images have")
        say(f"{count} changed since the last run: {examples(edited)}.")
    if moved := naming.vanished(entries, index):
        count = counted(len(moved), "image has", "images have")
        say(f"{count} moved, and lost the old name: {examples(moved)}.")
    writer.forget(moved)  # first, since only a name that is new shows a move
    writer.name(entries)
    return names


def _announce(
    store: Folder, spec: Extraction, count: int, done: int, device: torch.device | None
) -> None:
    sparse, most = spec.is_cut, count * row_bytes(spec)
    typical, free = most * (RESNET_COMPRESSION if sparse else 1), store.free_bytes()
    need = f"about {human_bytes(typical)} of disk"
    need += f" (at most {human_bytes(most)})" if sparse else ""
    need += "" if free is None else f", and {human_bytes(free)} is free"
    if free is not None and free < typical * (0.5 if sparse else 0.8):
        raise PipelineError(
            f"The new features need {need} at {store}. Free some space, and repeat the command."
        )
    precision = native_precision(spec, device) if device else spec.precision
    say(
        f"Extracting {counted(count, 'image')} ({done:,} already done): {spec.title} at "
        f"{spec.size} px, {spec.grid[0]}×{spec.grid[1]}×{spec.channels}, {precision}.\n"
        f"{'It needs' if count == 1 else 'They need'} {need}."
    )
