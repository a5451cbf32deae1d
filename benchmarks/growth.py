"""How time and memory grow with the job."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, span
from benchmarks.processes import Timed, pipeline, python
from benchmarks.questions import PER_IMAGE
from benchmarks.serving import serve

Steps = Iterator[tuple[str, Callable[[], Timed]]]
READ_DATASET = (
    "import sys, pipeline; [item['question'] for item in pipeline.Dataset(*sys.argv[1:])]"
)


def _side_by_side(bench: Bench, steps: Callable[[Bench, int], Steps], large: int) -> None:
    counts = (max(8, large // 10), large)
    print(f"whole commands on {counts[0]:,} and {counts[1]:,} pictures, {PER_IMAGE} questions each")
    results: dict[str, list[list[Timed]]] = {}
    for _ in range(bench.repeats):
        for side, count in enumerate(counts):
            for name, step in steps(bench, count):
                results.setdefault(name, [[], []])[side].append(step())
    for name, sides in results.items():
        print(f"  {name:<40}", *map(_cost, sides), flush=True)


def _cost(runs: list[Timed]) -> str:
    peak = max(run.peak_bytes for run in runs)
    return f"{span(run.seconds for run in runs):>13} s {peak / 1e9:5.2f} GB"


def commands(bench: Bench) -> None:
    """data, fit, predict, pack, Dataset, folds and serve, small and ten times larger."""
    large = bench.sized(120, 2_000)
    bench.store(8, "siglip")  # any download is not timed
    _side_by_side(bench, _commands, large)
    pictures = sorted(bench.photos(large).iterdir())[:10]
    print("  serve:", serve(bench.work / f"commands-{large}/fit", pictures), flush=True)


def _commands(bench: Bench, count: int) -> Steps:
    store, tables, here = bench.store(count), bench.table(count), bench.fresh(f"commands-{count}")
    here.mkdir()
    data, images, run = (
        ("--data", tables),
        ("--images", bench.photos(count)),
        ("--run", here / "fit"),
    )
    yield "data", partial(pipeline, "data", *data)
    yield (
        "fit",
        partial(bench.trained, *images, *data, *run, "--weights", bench.siglip, command="fit"),
    )
    where = ("--data", tables / "val.csv", "--output", here / "answers.csv")
    yield "predict, a quarter of them", partial(pipeline, "predict", *images, *where, *run)
    yield "pack", partial(pipeline, "pack", "--output", here / "model.zip", *run)
    yield (
        "Dataset, every item (ResNet)",
        partial(python, "-c", READ_DATASET, store, tables, "train"),
    )
    folds = ("--features", store, "--run", here / "folds", "--folds", 3, "--epochs", 1)
    yield "train --folds 3, one epoch (ResNet)", partial(bench.trained, *data, *folds)


def stages(bench: Bench) -> None:
    """The other commands, with the papers' backbones, small and ten times larger."""
    _side_by_side(bench, _stages, bench.sized(120, 2_000))


def _stages(bench: Bench, count: int) -> Steps:
    here, folder = bench.fresh(f"stages-{count}"), bench.photos(count)
    here.mkdir()
    learn = partial(bench.trained, "--data", bench.table(count), "--epochs", 1)
    pictures = ("--images", folder, "--weights", "random")
    stores = {
        "ResNet-34": ("--backbone", "resnet34"),
        "ResNet-152": ("--backbone", "resnet152"),
        "ResNet-50 stage 4, 448 px": ("--stage", 4, "--size", 448),
    }
    for name, options in stores.items():
        store, run = ("--features", here / f"{name}.zarr"), ("--run", here / name)
        extract = partial(pipeline, "extract", *pictures, *options, *store)
        yield f"extract, {name}", extract
        yield f"  train on {name}", partial(learn, *store, *run)
    # On the last and largest of those.
    yield (
        "  train updown",
        partial(learn, *store, "--set", "model=updown", "--run", here / "updown"),
    )
    yield "  extract again", extract
    maps, boxes = here / "maps.h5", _boxes(here / "boxes.tsv", count)
    for name, arguments in {
        "  eval": ("eval", *run),
        "  report": ("report", *run),
        "  verify": ("verify", *store),
        "  export": ("export", maps, *store),
        "  import that HDF5": ("import", maps, "--features", here / "maps.zarr"),
        "import TSV, 36 boxes an image": ("import", boxes, "--features", here / "boxes.zarr"),
    }.items():
        yield name, partial(pipeline, *arguments)
    for name, blocks in (("ResNet-34", "3:2,4,6"), ("ResNet-152", "3:34,36")):
        tuned = (*stores[name], "--blocks", blocks, "--run", here / f"tuned {name}")
        yield f"finetune {name}, {blocks}", partial(learn, *pictures, *tuned, command="finetune")


def _boxes(path: Path, count: int) -> Path:
    """Bottom-up features in the original layout, with random values of which half are zero."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for number in range(count):
            arrays = (random.standard_normal((36, n), np.float32).clip(0) for n in (4, 2048))
            file.write(b"%d\t640\t480\t36\t%b\t%b\n" % (number, *map(base64.b64encode, arrays)))
    return path


def memory(bench: Bench) -> None:
    """Training's peak memory over a store, and over one ten times larger."""
    large = bench.sized(3_000, 20_000)
    for images in (max(8, large // 10), large):
        data = bench.vqa(int(images * PER_IMAGE), 16, images)
        # The same model and batch, which would otherwise follow the number of questions.
        same = ("--set", "answers=1000", "--set", "batch_size=128", "--epochs", 1)
        where = ("--data", data, "--features", bench.store(images), "--run", bench.fresh("run"))
        print(
            f"an epoch over {images:,} pictures:", _cost([bench.trained(*where, *same)]), flush=True
        )
