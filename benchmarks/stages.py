"""The stages beside the stock recipes."""

import os
from unittest import mock

from benchmarks import jobs
from benchmarks.bench import OFFLINE, Bench, compare
from benchmarks.processes import pipeline, python

RESNET50_STAGE3_OPERATIONS = 6.56e9  # twice the multiply-adds of its convolutions, at 224 px
VQA_TRAIN, VQA_VAL = 443_757, 214_354
# oneDNN, MKL and PyTorch's own kernels, each held to what a processor without AVX-512 has.
AVX2 = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")
AVX2["ATEN_CPU_CAPABILITY"] = "avx2"


def _stock_extraction(bench: Bench, *recipes: str) -> dict[str, float]:
    # On a GPU a short job would be mostly the start of the loader's processes.
    photos = bench.photos(bench.images if bench.on_gpu else max(192, bench.images // 15))
    return {recipe: bench.baseline("extract_baseline.py", recipe, photos) for recipe in recipes}


def _extraction(bench: Bench, store: str, stock: dict[str, float], *options: str) -> float:
    timed = bench.extracted(bench.fresh(store), bench.images, *options)
    rate, start = bench.images / timed.result["seconds"], timed.seconds - timed.result["seconds"]
    compare(" ".join(("extract", *options)), rate, "images/s", stock, start)
    return rate


def extract(bench: Bench) -> None:
    stock = _stock_extraction(bench, *(["tuned"] if bench.on_gpu else ["plain", "tuned"]))
    rate = _extraction(bench, "features.zarr", stock)
    size = sum(f.stat().st_size for f in bench.work.glob("features.zarr/*/*")) / bench.images
    print(f"  {bench.share_of_peak(rate * RESNET50_STAGE3_OPERATIONS)}; {size:,.0f} B an image")
    _extraction(bench, "other.zarr", stock, "--decode", "reduced")
    if not bench.on_gpu:
        _extraction(bench, "other.zarr", stock, "--precision", "int8")


def _stock_training(bench: Bench, *recipes: str) -> dict[str, float]:
    steps = ("--steps", 100 if bench.on_gpu else 4)
    rates = {recipe: bench.baseline("train_baseline.py", recipe, *steps) for recipe in recipes}
    if bench.on_gpu:  # where small batches wait for their kernels' launches
        larger = ("tuned", "--steps", 30, "--batch-size", 512)
        rates["tuned, in batches of 512"] = bench.baseline("train_baseline.py", *larger)
    return rates


def train(bench: Bench) -> None:
    data, run = bench.data(bench.questions, bench.questions, bench.images), bench.fresh("run")
    where = ("--data", data, "--features", bench.store, "--run", run)
    # Where the job has too few images for its questions, groups are still no larger than VQA's.
    timed = pipeline("train", *where, "--epochs", 2, "--set", "group_size=6", *OFFLINE)
    first, steady = timed.result["epochs"]
    rate, start = steady["questions_per_second"], timed.seconds - 2 * steady["seconds"]
    compare("train", rate, "questions/s", _stock_training(bench, "plain", "tuned"), start)
    print(
        f"  {bench.share_of_peak(rate * bench.stock('operations_per_question', run))}; waiting for "
        f"data {steady['waiting_for_data']:.1%}; the first epoch's steps took "
        f"{bench.questions / first['questions_per_second']:.1f} s and the second's "
        f"{bench.questions / rate:.1f} s, or {steady['seconds']:.1f} s with validation"
    )
    whole = pipeline("eval", "--run", run).seconds
    start = pipeline("eval", "--run", run, "--data", bench.data(1, 1, 1)).seconds
    stock = {"tuned": bench.stock("predict", bench.shared / "baselines")}
    compare("predict", bench.questions / (whole - start), "questions/s", stock, start)


def avx2(bench: Bench) -> None:
    """A processor without bf16, imitated."""
    images, questions = bench.images // 10, bench.questions // 4
    where = ("--data", bench.data(questions, 1, bench.images), "--features", bench.store)
    with mock.patch.dict(os.environ, AVX2):
        timed = bench.extracted(bench.fresh("other.zarr"), images, "--precision", "fp32")
        seconds, stock = timed.result["seconds"], _stock_extraction(bench, "plain")
        compare("extract, AVX2", images / seconds, "images/s", stock, timed.seconds - seconds)
        settings = ("--epochs", 1, "--set", "precision=fp32", *OFFLINE)
        timed = pipeline("train", *where, "--run", bench.fresh("run"), *settings)
        epoch, stock = timed.result["epochs"][0], _stock_training(bench, "plain")
        start = timed.seconds - epoch["seconds"]
        compare("train, AVX2", epoch["questions_per_second"], "questions/s", stock, start)


def finetune(bench: Bench) -> None:
    count = min(bench.questions // 2, 30_000)
    images = int(count / jobs.QUESTIONS_PER_IMAGE) + 1
    where = ("--images", bench.photos(images), "--data", bench.data(count, 1, images))
    network = ("--backbone", "resnet34", "--weights", "random", "--blocks", "3:2,4,6")
    run = ("--run", bench.fresh("tuned"), "--epochs", 2)
    timed = pipeline("finetune", *where, *network, *run, *OFFLINE)
    epoch, stock = timed.result["epochs"][1], {"from pixels": bench.stock("finetune")}
    start = timed.seconds - 2 * epoch["seconds"]
    compare("finetune", epoch["questions_per_second"], "questions/s", stock, start)


def score(bench: Bench) -> None:
    data = bench.data(VQA_TRAIN, VQA_VAL, bench.images)
    ours = pipeline("eval", "--data", data, "--results", data / "answers-val.txt").seconds
    file = str(data / "v2_mscoco_val2014_annotations.json")
    load = python("-c", f"import json; json.load(open({file!r}))").seconds
    print(f"score {VQA_VAL:,} answers: {ours:.2f} s, {ours / load:.2f}× json.load's {load:.2f} s")
