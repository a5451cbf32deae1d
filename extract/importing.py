"""Streaming features made elsewhere into a store."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import torch
from msgspec import structs

from extract.bottom_up import open_tsv
from extract.feature_file import FeatureFile, Item, TruncatedRow
from extract.hdf5 import open_hdf5
from pipeline.encoders.spec import Import
from pipeline.errors import PipelineError, examples
from pipeline.extraction.naming import reconcile
from pipeline.store.catalogue import Entry
from pipeline.store.coding import encode
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout, holds_features, read_layout
from pipeline.store.writer import StoreWriter, writing
from pipeline.system.console import Progress, counted, say
from pipeline.system.files import printable
from pipeline.system.shell import quoted
from pipeline.system.sketches import sketch, unlike

SKETCHED_IMAGES = 128
MOST_CUT_ROWS = 100  # more are no accident


def import_files(
    files: Sequence[Path], store: Folder, storage: Any, max_boxes: int, like: Folder | None = None
) -> tuple[int, int]:
    """Return how many images were imported, and how many the store already had.

    `like` is a store of the same detector, on the user's word.
    """
    opened = [open_hdf5(f) if h5py.is_hdf5(f) else open_tsv(f, max_boxes) for f in files]
    identities = [Import(f.channels, f.locations, f.grid, storage) for f in opened]
    for file, identity in zip(files, identities, strict=True):
        if identity != identities[0]:
            raise PipelineError(
                f"{files[0]} and {file} hold features of different shapes. Import each into its "
                "own --features store."
            )
    sketches = {} if like else dict(zip(files, map(_sketch, opened), strict=True))
    # The first import names the detector for good.
    source = like or (store if holds_features(store) else None)
    detector = _detector(source) if source else sketches[files[0]]
    if source is None:
        _refuse_others(sketches, detector, str(files[0]), store)
    identity = structs.replace(identities[0], detector=detector)
    with writing(store, Layout.new(identity, None)) as writer:
        _refuse_others(sketches or {like: detector}, _detector(store), str(store), store)
        had, keys, cut, whole = set(writer.keys), list[str](), list[TruncatedRow](), set[str]()
        for number, (file, features) in enumerate(zip(files, opened, strict=True), 1):
            entries = _stream(file, features, writer, cut)
            whole |= entries.keys()
            if number == len(files):
                _check_truncated(cut, whole)
            writer.name(reconcile(entries, writer.index, writer.keys))
            keys += [entry.key for entry in entries.values()]
    skipped = sum(key in had for key in keys)
    return len(keys) - skipped, skipped


def _sketch(features: FeatureFile) -> str | None:
    with closing(features.items()) as items:
        first = islice(items, SKETCHED_IMAGES)
        return sketch((item.name, item.load()) for item in first if isinstance(item, Item))


def _detector(store: Folder) -> str | None:
    identity = read_layout(store).identity
    if not isinstance(identity, Import):
        raise PipelineError(
            f"{store} holds extracted features, not imported ones. Name another store."
        )
    return identity.detector


def _refuse_others(
    sketches: dict[Any, str | None], detector: str | None, owner: str, store: Folder
) -> None:
    for file, sketched in sketches.items():
        if evidence := unlike(detector, sketched):
            raise PipelineError(
                f"{file} and {owner} seem to be from different detectors: {evidence}. Import each "
                f"into its own --features store. If one detector made both, import {file} after "
                f"the other, with --like {quoted(store)}."
            )


def _check_truncated(cut: Sequence[TruncatedRow], whole: set[str]) -> None:
    for row in cut:
        if row.name not in whole:
            raise PipelineError(row.problem)
    if cut:
        names, count = examples([row.name for row in cut]), counted(len(cut), "cut row")
        say(f"Passed over {count} of images that also come whole: {names}.")


def _stream(
    file: Path, features: FeatureFile, writer: StoreWriter, cut: list[TruncatedRow]
) -> dict[str, Entry]:
    origin, entries = printable(file.resolve()), dict[str, Entry]()
    with Progress(file.name, features.total, "images") as progress:
        for item in features.items():
            if isinstance(item, TruncatedRow):
                cut.append(item)
                if len(cut) > MOST_CUT_ROWS:
                    raise PipelineError(cut[0].problem)
                continue
            name, key, load = item
            if entries.setdefault(name, Entry(key, origin, "")).key != key:
                raise PipelineError(f"{file} has the image {name} twice, with different features.")
            reconcile({name: entries[name]}, writer.index, writer.keys)  # refuses a clash at once
            if key not in writer.keys:
                coded = encode(torch.from_numpy(load())[None], writer.layout.identity.storage)
                if not coded.finite().all():
                    raise PipelineError(f"{file}: the features of image {name} are not finite.")
                writer.add([key], coded)
            progress.advance(1)
    writer.flush()
    return entries
