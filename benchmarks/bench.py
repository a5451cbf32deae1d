"""What the parts of the benchmark share: their jobs, and ways to run ours and the stock recipes."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import photos, questions
from benchmarks.processes import Timed, apart, pipeline, python

Figures = dict[str, list[float]]  # by name, one for each run
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass
class Bench:
    originals: Path | None
    real: Path | None
    images: int | None
    questions: int | None
    repeats: int
    work: Path
    weights: str
    siglip: str
    blip: str
    settings: tuple[str, ...]
    against: Path | None
    avx2: bool

    def __post_init__(self) -> None:
        """What was made from other photos or weights is never taken for this job's."""
        inputs = (self.originals and self.originals.resolve(), self.weights, self.siglip)
        self.work = self.work.resolve() / hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
        self.work.mkdir(parents=True, exist_ok=True)
        if self.avx2:
            os.environ |= AVX2

    def photos(self, count: int, size: tuple[int, int] | None = None) -> Path:
        return apart(photos.copies, self.originals, self.work, count, size)

    def dots(self, count: int) -> Path:
        return apart(photos.dots, self.work, count)

    def vqa(self, train: int, val: int, images: int) -> Path:
        return apart(questions.official, self.work, {"train": train, "val": val}, images)

    def table(self, images: int, each: float = questions.PER_IMAGE) -> Path:
        return questions.tables(self.work, images, each)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def encoder(self, name: str) -> tuple[str, ...]:
        return {
            "resnet": ("--weights", self.weights),
            "siglip": ("--backbone", "siglip", "--weights", self.siglip),
            "dinov2": ("--backbone", "dinov2"),
            "blip": ("--backbone", "blip-vqa", "--weights", self.blip),
        }[name]

    def store(self, count: int, encoder: str = "resnet") -> Path:
        """Made once, and not timed."""
        store = self.work / f"{encoder}-{count}.zarr"
        pipeline(
            "extract", "--images", self.photos(count), *self.encoder(encoder), "--features", store
        )
        return store

    def trained(self, *options: object, command: str = "train", until: str | None = None) -> Timed:
        settings = [word for setting in self.settings for word in ("--set", setting)]
        return pipeline(command, *options, *settings, until=until)

    def small_run(self, encoder: str) -> Path:
        """A model to answer with. What it has learnt does not affect the time."""
        run = self.fresh(f"{encoder}-run")
        where = ("--data", self.table(8), "--features", self.store(8, encoder), "--run", run)
        self.trained(*where, "--epochs", 1)
        return run

    def repeated(self, measure: Callable[[], Mapping[str, float]]) -> Figures:
        """Ours and the stock recipes take turns, so that a busy minute slows both."""
        runs = [measure() for _ in range(self.repeats)]
        return {name: [run[name] for run in runs] for name in runs[0]}

    @cached_property
    def device(self) -> dict[str, Any]:
        """From a process of its own, so that this one never holds the device or its memory."""
        return python("-m", "benchmarks.baselines.stopwatch").result

    def sized(self, on_cpu: int, on_gpu: int) -> int:
        """A part's number of pictures."""
        return self.images or (on_gpu if self.device["gpu"] else on_cpu)

    def describe(self) -> None:
        device = self.device
        print(
            f"{device['name']}, {device['cores']} cores, {'bf16' if device['mixed'] else 'fp32'}; "
            f"matrix peak {device['peak'] / 1e9:,.0f} GFLOP/s; ranges over {self.repeats} runs",
            flush=True,
        )


def stock(recipe: str, *arguments: object) -> float:
    return python("-m", f"benchmarks.baselines.{recipe}", *arguments).result["rate"]


def span(values: Iterable[float], digits: int = 1) -> str:
    ordered = sorted(values)
    low, high = (f"{value:,.{digits}f}" for value in (ordered[0], ordered[-1]))
    return low if low == high else f"{low}–{high}"


def show(title: str, figures: Figures, unit: str, digits: int = 1) -> None:
    """Each figure, and its ratio to each one whose name starts with "stock"."""
    print(title)
    against = [name for name in figures if name.startswith("stock")]
    for name, values in figures.items():
        line = f"  {name:<48} {span(values, digits):>15} {unit}"
        for other in [] if name in against else against:
            ratios = (a / b for a, b in zip(values, figures[other], strict=True))
            line += f"  {span(ratios, 2)}× {other}"
        print(line, flush=True)
