"""What `fit` will download, and how long it should take."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from pipeline.encoders.pretrained.families import BLIP, COSTS, DEFAULT_SOURCES
from pipeline.fitting.stores import Encoding
from pipeline.settings import MINILM
from pipeline.system.console import human_bytes, say
from pipeline.system.devices import has_bf16
from pipeline.system.hub import is_cached
from pipeline.text.sentences import DEFAULT_DOWNLOAD

# Operations in GFLOP, and the share of a matrix product's rate that the whole command reaches.
BLIP_PICTURE, BLIP_QUESTION, TRAINED_QUESTION, EFFICIENCY = 16.0, 4.0, 4.0, 0.8


def announce(
    wanted: Collection[Encoding],
    pictures: int,
    questions: int,
    trained: int,
    sentences: str,
    device: torch.device,
) -> None:
    """`trained` counts each question once more for each fold."""
    downloads, work = {}, TRAINED_QUESTION * min(trained, 20_000 + trained // 4) * len(wanted)
    for encoding in wanted:
        family, weights, done = encoding.family, encoding.weights, encoding.stored()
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
