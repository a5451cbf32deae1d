"""The stores that `fit` trains on: where they go, what they will cost, and filling them."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pipeline.encoders.pretrained.families import BLIP, COSTS, DEFAULT_SOURCES
from pipeline.errors import PipelineError, examples
from pipeline.extraction.api import extract
from pipeline.pictures.listing import Listing
from pipeline.questions.dataset import UNSPLIT, DataSet
from pipeline.questions.matching import CONTENT, ImageMatcher
from pipeline.questions.table import distinct
from pipeline.runs.manifest import checksum
from pipeline.settings import MINILM
from pipeline.store.reader import FeatureStore
from pipeline.system.console import human_bytes, say, silenced
from pipeline.system.devices import has_bf16
from pipeline.system.files import printable
from pipeline.system.hub import is_cached
from pipeline.text.sentences import DEFAULT_DOWNLOAD

LEARNT_FROM = ("train", "val", UNSPLIT)
# Operations in GFLOP, and the share of a matrix product's rate that the whole command reaches.
BLIP_PICTURE, BLIP_QUESTION, TRAINED_QUESTION, EFFICIENCY = 16.0, 4.0, 4.0, 0.8


class PlannedStore(NamedTuple):
    family: str
    weights: str | None
    path: Path


def store_for(family: str, weights: str | None, images: Path, run: Path) -> PlannedStore:
    """Beside the run, so that other seeds and --best share it. Other pictures get their own."""
    name = family if weights is None else f"{family}-{checksum(printable(weights))[:8]}"
    path, folder = run.parent / f"{name}.zarr", images.resolve()
    with suppress(PipelineError), silenced():
        origins = [origin.resolve() for origin in FeatureStore(path).folders() if origin.exists()]
        if origins and folder not in origins and folder.parent not in origins:
            path = path.with_stem(f"{name}-{checksum(printable(folder))[:8]}")
    return PlannedStore(family, weights, path)


def asked_about(data: DataSet, listing: Listing, skip_missing: bool) -> Collection[str]:
    """The pictures to extract: all, unless most of them have no question.

    Pictures that training would miss are refused here, before the long work.
    """
    origin = printable(listing.folder.resolve())
    matcher, named = ImageMatcher({name: (name, origin) for name in listing.files}), set[str]()
    for split in sorted(data.splits, key=lambda name: name not in LEARNT_FROM):
        try:
            references = distinct(data.read(split).table["image"])[0]
        except PipelineError:
            if split in LEARNT_FROM:
                raise
            return listing.files
        try:
            found = {reference: matcher.match(reference, split) for reference in references}
        except PipelineError:  # only their contents can tell whether such names are ambiguous
            return listing.files
        if any(reference.startswith(CONTENT) for reference in references):
            return listing.files
        missing = [reference for reference, name in found.items() if name is None]
        if missing and split in LEARNT_FROM and (not skip_missing or len(missing) == len(found)):
            raise PipelineError(
                f"'{split}' asks about {len(missing):,} images that are missing from "
                f"{listing.folder}: {examples(missing)}. Check --images, or leave their questions "
                "out with --skip-missing."
            )
        named.update(filter(None, found.values()))
    return named if 2 * len(named) < len(listing.files) else listing.files


def announce(
    wanted: Collection[PlannedStore],
    pictures: int,
    questions: int,
    trained: int,
    sentences: str,
    device: torch.device,
) -> None:
    """`trained` counts each question once more for each fold."""
    downloads, work = {}, TRAINED_QUESTION * min(trained, 20_000 + trained // 4) * len(wanted)
    for family, weights, path in wanted:
        done = 0
        with suppress(PipelineError), silenced():
            done = len(FeatureStore(path))
        if not done:
            downloads[weights or DEFAULT_SOURCES[family]] = (
                None if weights else COSTS[family].download
            )
        work += max(0, pictures - done) * COSTS[family].gflop
        if family == BLIP and done < pictures:
            work += pictures * BLIP_PICTURE + questions * BLIP_QUESTION
    downloads[sentences] = DEFAULT_DOWNLOAD if sentences == MINILM else None
    minutes = work / (EFFICIENCY * _gflops(device)) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(2, round(minutes))} minutes"
    say(
        f"Fitting {questions:,} questions and {pictures:,} pictures on {device}. "
        f"{_downloads(downloads)} It should take {'about' if minutes >= 2 else 'under'} {duration}"
        ", downloads aside. If it is stopped, the same command continues."
    )


def _downloads(sizes: Mapping[str, int | None]) -> str:
    named = [
        name if size is None else f"{name} ({human_bytes(size)})"
        for name, size in sizes.items()
        if not Path(name).expanduser().exists() and not is_cached(name)
    ]
    return f"To download, once: {', '.join(named)}." if named else "There is nothing to download."


def _gflops(device: torch.device) -> float:
    x, best = torch.ones(768, 768, device=device), 0.0
    x = x.bfloat16() if has_bf16(device) else x
    end = time.perf_counter() + 0.2
    while not best or time.perf_counter() < end:
        began = time.perf_counter()
        float((x @ x)[0, 0])
        best = max(best, 2 * 768**3 / 1e9 / (time.perf_counter() - began))
    return best


def fill(
    wanted: PlannedStore,
    images: Path,
    names: Collection[str],
    precision: str | None,
    device: torch.device,
) -> FeatureStore:
    """A picture that cannot be read stops the training only if a question asks about it."""
    family, weights, path = wanted
    backbone = family if weights is None or family == BLIP else None  # else any family will do
    extract(
        images,
        path,
        backbone,
        weights,
        precision=precision,
        device=str(device),
        only=lambda _: names,
    )
    return FeatureStore(path)
