"""The commands on files of VQA v2's shape, with stand-ins for the pictures and the encoders."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.bench import Bench
from benchmarks.processes import python
from benchmarks.questions import VQA_IMAGES, VQA_TRAIN, VQA_VAL

LOOK_SECONDS = 0.25


class Watched(NamedTuple):
    seconds: float
    peak_bytes: int  # of all its processes together
    silence: float  # the longest, in seconds

    def __str__(self) -> str:
        return (
            f"{self.seconds:7,.0f} s {self.peak_bytes / 1e9:5.2f} GB, silent {self.silence:4.1f} s"
        )


def full(bench: Bench) -> None:
    """extract, train, eval, fit, report and predict at a tenth of VQA v2's size, then at all."""
    python("-m", "benchmarks.standin", bench.work / "standin")
    whole = bench.questions or VQA_TRAIN
    for train in (whole // 10, whole):
        val, images = (train * count // VQA_TRAIN for count in (VQA_VAL, VQA_IMAGES))
        print(f"{train:,} + {val:,} questions on {images:,} pictures, one epoch", flush=True)
        (here := bench.fresh(f"full-{train}")).mkdir()
        for name, arguments in _commands(bench, bench.dots(images), bench.vqa(train, val, images)):
            print(f"  {name:<16}", _watched(arguments, here, here / f"{name}.log"), flush=True)
        for folder in sorted(here.glob("**/derived")):
            size = sum(file.stat().st_size for file in folder.iterdir())
            print(f"  {folder.relative_to(here)} holds {size / 1e9:.2f} GB", flush=True)


def _commands(
    bench: Bench, pictures: Path, files: Path
) -> Iterator[tuple[str, tuple[object, ...]]]:
    images, data, standin = ("--images", pictures), ("--data", files), bench.work / "standin"
    small = ("--backbone", "resnet34", "--weights", "random", "--size", 32)
    yield "extract", ("extract", *images, *small)
    yield "train", ("train", *data, "--epochs", 1)
    yield "eval", ("eval", "--split", "val")
    run = ("--run", "runs/fit")
    settings = ("--set", "epochs=1", "--set", f"sentence_encoder={standin / 'sentences'}")
    yield "fit", ("fit", *images, *data, *run, "--weights", standin / "siglip", *settings)
    yield "report", ("report", *run)
    asked = ("--data", next(files.glob("*val2014_questions.json")), "--output", "answers.csv")
    yield "predict", ("predict", *images, *run, *asked)


def _watched(arguments: tuple[object, ...], folder: Path, log: Path) -> Watched:
    """The log has each message after the second at which it came, and the memory by then."""
    command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    began = spoke = time.perf_counter()
    silence, peaks = 0.0, [0]
    with (
        psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=folder
        ) as process,
        log.open("w", buffering=1) as file,
    ):
        threading.Thread(target=_watch_memory, args=(process, peaks), daemon=True).start()
        for line in process.stdout:
            now = time.perf_counter()
            silence, spoke = max(silence, now - spoke), now
            file.write(f"{now - began:7.1f} s {peaks[-1] / 1e9:5.2f} GB  {line}")
            peaks.append(0)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed; see {log}.")
    now = time.perf_counter()
    return Watched(now - began, max(peaks), max(silence, now - spoke))


def _watch_memory(process: psutil.Popen, peaks: list[int]) -> None:
    """A page that processes share counts once for each."""
    while process.returncode is None:
        with suppress(psutil.Error):
            family = (process, *process.children(recursive=True))
            peaks[-1] = max(peaks[-1], sum(each.memory_info().rss for each in family))
        time.sleep(LOOK_SECONDS)
