"""python -m benchmarks [PART]...: print each rate beside the stock recipes' rates."""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click

from benchmarks import jobs
from benchmarks.processes import Timed, pipeline, python

OFFLINE = ("--set", "word_vectors=none")
RESNET50_STAGE3_OPERATIONS = 6.56e9  # twice the multiply-adds of its convolutions, at 224 px


@dataclass
class Bench:
    shared: Path
    work: Path
    images: int
    questions: int

    def photos(self, count: int) -> Path:
        return jobs.photos(self.shared / "data/vqa2/coco", self.work, count)

    def data(self, train: int, val: int, images: int) -> Path:
        counts = {"train": train, "val": val}
        return jobs.questions(self.shared / "data/scoring/real", self.work, counts, images)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def extracted(self, store: Path, count: int, *options: str) -> Timed:
        source = ("--images", self.photos(count), "--weights", self.weights)
        return pipeline("extract", *source, "--features", store, *options)

    @cached_property
    def weights(self) -> str:
        """Real weights where there are any: they decide how well the store compresses."""
        from huggingface_hub import try_to_load_from_cache

        name = "timm/resnet50.tv_in1k"
        return name if try_to_load_from_cache(name, "model.safetensors") else "random"

    @cached_property
    def store(self) -> Path:
        self.extracted(self.work / "features.zarr", self.images)
        return self.work / "features.zarr"

    def stock(self, function: str, *arguments: Path) -> float:
        """In a process of its own, so that this one never holds the device or its memory."""
        given = ", ".join(f"Path({str(argument)!r})" for argument in arguments)
        return python("-c", f"from benchmarks.stock import *; print({function}({given}))").result

    def baseline(self, script: str, *arguments: object) -> float:
        timed = python(self.shared / "baselines" / script, *arguments)
        return next(iter(timed.result.values()))

    def extract(self) -> None:
        timed = self.extracted(self.fresh("features.zarr"), self.images)
        rate, few = self.images / timed.result["seconds"], self.photos(max(192, self.images // 30))
        stock = {r: self.baseline("extract_baseline.py", r, few) for r in ("plain", "tuned")}
        _compare("extract", rate, "images/s", stock, timed.seconds - timed.result["seconds"])
        peak = self.stock("matrix_peak")
        share = rate * RESNET50_STAGE3_OPERATIONS / peak
        size = sum(f.stat().st_size for f in self.work.glob("features.zarr/*/*")) / self.images
        print(
            f"  {share:.0%} of the matrix peak of {peak / 1e9:,.0f} GFLOP/s; {size:,.0f} B an image"
        )

    def int8(self) -> None:
        timed = self.extracted(self.fresh("int8.zarr"), self.images, "--precision", "int8")
        rate, few = self.images / timed.result["seconds"], self.photos(max(192, self.images // 30))
        stock = {"tuned": self.baseline("extract_baseline.py", "tuned", few)}
        _compare("extract int8", rate, "images/s", stock, timed.seconds - timed.result["seconds"])

    def train(self) -> None:
        data, run = self.data(self.questions, self.questions, self.images), self.fresh("run")
        where = ("--data", data, "--features", self.store, "--run", run)
        timed = pipeline("train", *where, "--epochs", 1, *OFFLINE)
        epoch = timed.result["epochs"][0]
        stock = {r: self.baseline("train_baseline.py", r, "--steps", 2) for r in ("plain", "tuned")}
        rate = epoch["questions_per_second"]
        _compare("train", rate, "questions/s", stock, timed.seconds - epoch["seconds"])
        print(f"  waiting for data {epoch['waiting_for_data']:.1%}")
        whole = pipeline("eval", "--run", run).seconds
        start = pipeline("eval", "--run", run, "--data", self.data(1, 1, 1)).seconds
        stock = {"tuned": self.stock("predict", self.shared / "baselines")}
        _compare("predict", self.questions / (whole - start), "questions/s", stock, start)

    def finetune(self) -> None:
        count = self.questions // 2
        images = int(count / jobs.QUESTIONS_PER_IMAGE) + 1
        where = ("--images", self.photos(images), "--data", self.data(count, 1, images))
        network = ("--backbone", "resnet34", "--weights", "random", "--blocks", "3:2,4,6")
        timed = pipeline(
            "finetune", *where, *network, "--run", self.fresh("tuned"), "--epochs", 1, *OFFLINE
        )
        epoch, stock = timed.result["epochs"][0], {"from pixels": self.stock("finetune")}
        rate = epoch["questions_per_second"]
        _compare("finetune", rate, "questions/s", stock, timed.seconds - epoch["seconds"])

    def score(self) -> None:
        data = self.data(443_757, 214_354, self.images)
        ours = pipeline("eval", "--data", data, "--results", data / "answers-val.txt").seconds
        file = str(data / "v2_mscoco_val2014_annotations.json")
        load = python("-c", f"import json; json.load(open({file!r}))").seconds
        print(f"score 214,354 answers: {ours:.2f} s, {ours / load:.2f}× json.load's {load:.2f} s")

    def startup(self) -> None:
        seconds = statistics.median(python("-m", "pipeline", "--help").seconds for _ in range(5))
        print(f"--help: {seconds:.2f} s")
        where = ("--data", self.data(443_757, 214_354, self.images), "--features", self.store)
        timed = pipeline("train", *where, "--run", self.fresh("run"), *OFFLINE, until="Training")
        print(
            f"ready for the first step of 443,757 + 214,354 questions: {timed.seconds:.1f} s, "
            f"{timed.peak_bytes / 1e9:.2f} GB"
        )

    def dask(self) -> None:
        from benchmarks.cluster import scheduling

        scheduling(self.work, 200_000)

    def memory(self) -> None:
        """An epoch over every image of a store, and of one ten times larger."""
        small, peaks = self.images // 10, []
        self.extracted(self.work / "small.zarr", small)
        for store, images in ((self.work / "small.zarr", small), (self.store, self.images)):
            data = self.data(int(images * jobs.QUESTIONS_PER_IMAGE), 500, images)
            # The same model and batch, which would otherwise follow the number of questions.
            same = ("--set", "answers=1000", "--set", "batch_size=128", "--epochs", 1, *OFFLINE)
            where = ("--data", data, "--features", store, "--run", self.fresh("run"))
            timed = pipeline("train", *where, *same)
            peaks.append(timed.peak_bytes / 1e9)
        print(
            f"peak memory in training: {peaks[0]:.2f} GB on {small:,} images, {peaks[1]:.2f} GB on "
            f"{self.images:,} ({peaks[1] / peaks[0] - 1:+.1%})"
        )


def _compare(name: str, rate: float, unit: str, stock: dict[str, float], start: float) -> None:
    ratios = ", ".join(f"{rate / r:.2f}× {recipe} ({r:,.1f})" for recipe, r in stock.items())
    print(f"{name}: {rate:,.1f} {unit}; {ratios}; start-up {start:.1f} s", flush=True)


PARTS = ("extract", "int8", "train", "finetune", "score", "startup", "dask", "memory")
FOLDER = click.Path(path_type=Path)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--shared", type=FOLDER, default="../shared", help="Holds data/ and baselines/.")
@click.option("--work", type=FOLDER, default="build/benchmarks", help="For the jobs made.")
@click.option("--images", default=6000)
@click.option("--questions", default=10_000)
def main(parts: tuple[str, ...], shared: Path, work: Path, images: int, questions: int) -> None:
    bench = Bench(shared, work, images, questions)
    for part in parts or PARTS:
        measure: Callable[[], None] = getattr(bench, part)
        measure()


if __name__ == "__main__":
    main()
