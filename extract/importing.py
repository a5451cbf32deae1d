"""Streaming features made elsewhere into a store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import torch

from extract.bottom_up import open_tsv
from extract.foreign import Foreign
from extract.hdf5 import open_hdf5
from pipeline.encoders.spec import Import
from pipeline.errors import PipelineError
from pipeline.extraction.scan import printable, reconcile
from pipeline.store.catalogue import Entry
from pipeline.store.coding import encode
from pipeline.store.folder import Folder
from pipeline.store.layout import Layout
from pipeline.store.writer import StoreWriter, writing
from pipeline.system.console import Progress


def import_files(
    files: Sequence[Path], store: Folder, storage: Any, max_boxes: int
) -> tuple[int, int]:
    """Return how many images were imported, and how many the store already had."""
    opened = [open_hdf5(f) if h5py.is_hdf5(f) else open_tsv(f, max_boxes) for f in files]
    identities = [Import(f.channels, f.locations, f.grid, storage) for f in opened]
    for file, identity in zip(files, identities, strict=True):
        if identity != identities[0]:
            raise PipelineError(
                f"{files[0]} and {file} hold features of different shapes. Import each into its "
                "own --features store."
            )
    with writing(store, Layout.new(identities[0], None)) as writer:
        had = set(writer.keys)
        keys = [key for pair in zip(files, opened, strict=True) for key in _stream(*pair, writer)]
    skipped = sum(key in had for key in keys)
    return len(keys) - skipped, skipped


def _stream(file: Path, foreign: Foreign, writer: StoreWriter) -> list[str]:
    origin, entries = printable(file.resolve()), dict[str, Entry]()
    with Progress(file.name, foreign.total, "images") as progress:
        for name, key, load in foreign.items():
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
    writer.name(reconcile(entries, writer.index, writer.keys))
    return [entry.key for entry in entries.values()]
