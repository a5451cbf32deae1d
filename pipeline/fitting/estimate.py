"""What `fit` will download, and how long it should take."""

import time
from collections.abc import Collection, Mapping

import torch

from pipeline.encoders.checkpoint import WEIGHTS
from pipeline.encoders.defaults import DEFAULT_SOURCES
from pipeline.fitting.stores import Encoding
from pipeline.system.console import human_bytes, say
from pipeline.system.devices import has_bf16
from pipeline.text.sentences import sentence_checkpoint

# Operations in GFLOP, and the share of a matrix product's rate that the whole command reaches.
TRAINED_QUESTION, EFFICIENCY = 4.0, 0.8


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
        if (lacking := pictures - encoding.stored()) > 0:
            cost = encoding.cost()
            downloads[encoding.weights or DEFAULT_SOURCES[encoding.family]] = cost.download
            work += lacking * cost.picture + questions * cost.question
    downloads[sentences] = sentence_checkpoint(sentences).download_bytes(WEIGHTS)
    minutes = work / (EFFICIENCY * _gflops(device)) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(2, round(minutes))} minutes"
    say(
        f"Fitting {questions:,} questions and {pictures:,} pictures on {device}. "
        f"{_downloads(downloads)} It should take {'about' if minutes >= 2 else 'under'} {duration}"
        ", downloads aside. If it is stopped, the same command continues."
    )


def _downloads(sizes: Mapping[str, int]) -> str:
    named = [f"{name} ({human_bytes(size)})" for name, size in sizes.items() if size]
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
