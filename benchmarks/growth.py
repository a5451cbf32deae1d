"""How time and memory grow with the job."""

import statistics
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.bench import OFFLINE, Bench
from benchmarks.processes import pipeline, python
from benchmarks.stages import VQA_TRAIN, VQA_VAL


def startup(bench: Bench) -> None:
    seconds = statistics.median(python("-m", "pipeline", "--help").seconds for _ in range(5))
    print(f"--help: {seconds:.2f} s")
    where = ("--data", bench.data(VQA_TRAIN, VQA_VAL, bench.images), "--features", bench.store)
    timed = pipeline("train", *where, "--run", bench.fresh("run"), *OFFLINE, until="Training")
    print(
        f"ready for the first step of {VQA_TRAIN:,} + {VQA_VAL:,} questions: "
        f"{timed.seconds:.1f} s, {timed.peak_bytes / 1e9:.2f} GB"
    )


def commands(bench: Bench) -> None:
    """Every command on a small job and on one ten times larger, start-up included."""
    counts = (bench.images // 100, bench.images // 10)
    print(f"whole commands on {counts[0]:,} and {counts[1]:,} images, with 5.4 questions each:")
    for (name, small), (_, large) in zip(*(_commands(bench, n) for n in counts), strict=True):
        timed = [pipeline(*arguments) for arguments in (small, large)]
        figures = (f"{t.seconds:6.1f} s {t.peak_bytes / 1e9:5.2f} GB" for t in timed)
        print(f"  {name:<44}", *figures, flush=True)


def _commands(bench: Bench, count: int) -> Iterator[tuple[str, tuple[object, ...]]]:
    here, photos = bench.fresh(f"commands-{count}"), bench.photos(count)
    here.mkdir()
    questions = int(count * jobs.QUESTIONS_PER_IMAGE)
    learn = ("--data", bench.data(questions, questions, count), "--epochs", 1, *OFFLINE)
    pictures = ("--images", photos, "--weights", "random")
    stores = {
        "ResNet-34": ("--backbone", "resnet34"),
        "ResNet-152": ("--backbone", "resnet152"),
        "ResNet-50 stage 4, 448 px": ("--stage", 4, "--size", 448),
    }
    for name, options in stores.items():
        store, run = ("--features", here / f"{name}.zarr"), ("--run", here / name)
        yield f"extract, {name}", ("extract", *pictures, *options, *store)
        yield "  train, one epoch", ("train", *learn, *store, *run)
    # On the last and largest of those.
    updown = ("--set", "model=updown", "--run", here / "updown")
    yield "  train updown, one epoch", ("train", *learn, *store, *updown)
    yield "  extract again", ("extract", *pictures, *options, *store)
    yield "  eval", ("eval", *run)
    yield "  report", ("report", *run)
    yield "  ask", ("ask", next(photos.iterdir()), "What is this?", *run)
    yield "  verify", ("verify", *store)
    yield "  export", ("export", here / "maps.h5", *store)
    yield "  import that HDF5", ("import", here / "maps.h5", "--features", here / "maps.zarr")
    boxes = jobs.boxes(here / "boxes.tsv", count)
    yield "import TSV, 36 boxes an image", ("import", boxes, "--features", here / "boxes.zarr")
    for name, blocks in (("ResNet-34", "3:2,4,6"), ("ResNet-152", "3:34,36")):
        tuned = (*stores[name], "--blocks", blocks, "--run", here / f"tuned {name}")
        yield f"finetune {name}, {blocks}, one epoch", ("finetune", *pictures, *learn, *tuned)


def dask(bench: Bench) -> None:
    from benchmarks.cluster import scheduling

    scheduling(bench.work, 200_000)


def memory(bench: Bench) -> None:
    """An epoch over every image of a store, and of one ten times larger."""
    small, peaks = bench.images // 10, []
    bench.extracted(bench.work / "small.zarr", small)
    for store, images in ((bench.work / "small.zarr", small), (bench.store, bench.images)):
        data = bench.data(int(images * jobs.QUESTIONS_PER_IMAGE), 500, images)
        # The same model and batch, which would otherwise follow the number of questions.
        same = ("--set", "answers=1000", "--set", "batch_size=128", "--epochs", 1, *OFFLINE)
        where = ("--data", data, "--features", store, "--run", bench.fresh("run"))
        peaks.append(pipeline("train", *where, *same).peak_bytes / 1e9)
    print(
        f"peak memory in training: {peaks[0]:.2f} GB on {small:,} images, {peaks[1]:.2f} GB on "
        f"{bench.images:,} ({peaks[1] / peaks[0] - 1:+.1%})"
    )
