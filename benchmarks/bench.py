"""What the parts of the benchmark share: their jobs, and ways to run ours and the stock recipes."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import jobs
from benchmarks.processes import Timed, pipeline, python

OFFLINE = ("--set", "word_vectors=none")


@dataclass
class Bench:
    shared: Path
    work: Path
    images: int
    questions: int
    weights: str

    def photos(self, count: int) -> Path:
        return jobs.photos(self.shared / "data/vqa2/coco", self.work, count)

    def data(self, train: int, val: int, images: int) -> Path:
        counts = {"train": train, "val": val}
        return jobs.questions(self.shared / "data/scoring/real", self.work, counts, images)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def extracted(self, store: Path, count: int, *options: object) -> Timed:
        source = ("--images", self.photos(count), "--weights", self.weights)
        return pipeline("extract", *source, "--features", store, *options)

    @cached_property
    def store(self) -> Path:
        self.extracted(self.work / "features.zarr", self.images)
        return self.work / "features.zarr"

    @cached_property
    def _device(self) -> dict[str, Any]:
        return self.stock("describe_device")

    @property
    def on_gpu(self) -> bool:
        return self._device["gpu"]

    def share_of_peak(self, operations_per_second: float) -> str:
        peak = self._device["peak"]
        return f"{operations_per_second / peak:.0%} of the matrix peak of {peak / 1e9:,.0f} GFLOP/s"

    def stock(self, function: str, *arguments: Path | int) -> Any:
        """In a process of its own, so that this one never holds the device or its memory."""
        given = ", ".join(repr(a if isinstance(a, int) else str(a)) for a in arguments)
        call = f"import json, benchmarks.stock as s; print(json.dumps(s.{function}({given})))"
        return python("-c", call).result

    def baseline(self, script: str, *arguments: object) -> float:
        timed = python(self.shared / "baselines" / script, *arguments)
        return next(iter(timed.result.values()))


def compare(name: str, rate: float, unit: str, stock: dict[str, float], start: float) -> None:
    ratios = "".join(f"{rate / r:.2f}× {recipe} ({r:,.1f}); " for recipe, r in stock.items())
    print(f"{name}: {rate:,.1f} {unit}; {ratios}start-up {start:.1f} s", flush=True)
