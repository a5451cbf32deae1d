"""How time and memory grow with the job."""

import statistics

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
