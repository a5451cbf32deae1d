"""What each shortcut that changes numbers costs, on DAQUAR's train and val questions."""

import csv
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import Bench
from benchmarks.processes import pipeline

FOLDS, SEEDS = 4, 3
RECIPE = ("--epochs", 8, "--set", "dropout=0.5")
# Small enough that DAQUAR's 320×243 copies can be decoded at half their scale.
NETWORK = ("--backbone", "resnet34", "--size", 112)
EXACT = ("--precision", "fp32", "--storage", "float16")
STORES = {
    "8-bit store": ("--storage", "uint8"),
    "half-precision extraction": ("--precision", "auto"),
    "int8 extraction": ("--precision", "int8"),
    "reduced-scale decoding": ("--decode", "reduced"),
}
TRAININGS = {"bf16 training": "precision=fp32", "grouped batches": "group_size=1"}  # to undo each


def write_folds(daquar: Path, target: Path) -> list[Path]:
    """Folders that each hold a quarter out as val.csv.

    Photos of one room have consecutive numbers, and the test split has other rooms. So runs of
    consecutive numbers stay together: folds of single images would reward recognising a room.
    """
    rows = [row for name in ("train", "val") for row in _rows(daquar / f"{name}.csv")]
    numbers = [int(re.sub(r"\D", "", row[0])) for row in rows]
    counts, fold_of, sizes = Counter(numbers), dict[int, int](), [0] * FOLDS
    for number in sorted(counts):
        fold_of[number] = fold = fold_of.get(number - 1, sizes.index(min(sizes)))
        sizes[fold] += counts[number]
    folders = [target / f"fold-{fold}" for fold in range(FOLDS)]
    for fold, folder in enumerate(folders):
        folder.mkdir(parents=True, exist_ok=True)
        for split, held in (("train", False), ("val", True)):
            chosen = [r for r, n in zip(rows, numbers, strict=True) if (fold_of[n] == fold) == held]
            with (folder / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("image", "question", "answer"), *chosen])
    return folders


def _rows(path: Path) -> list[list[str]]:
    with path.open(newline="") as file:
        return list(csv.reader(file))[1:]


def _answers(run: Path, store: Path, exact: bool = False) -> tuple[NDArray, NDArray]:
    """A run's answers and their scores, from any store. `eval` takes only the run's own."""
    import torch

    from pipeline import FeatureStore, load_run
    from pipeline.questions.discovery import find_data
    from pipeline.questions.matching import ImageMatcher
    from pipeline.runs.examples import Examples, Images
    from pipeline.scoring.accuracy import question_scores

    model, features = load_run(run), FeatureStore(store)
    if exact:
        model.network.dtype = torch.float32
    split = find_data(model.run.data_unless(None)).read("val")
    images = Images.find(split.table, features, ImageMatcher(features.index))
    answers = model.predict(Examples(split.table, images, model.vocabulary, features))
    return np.array(answers), question_scores(split, answers, "2021")


def shortcuts(bench: Bench) -> None:
    """Each seed holds out another fold. Finished stores and runs under --work are used again."""
    daquar, here = bench.shared / "data/daquar", bench.work / "shortcuts"
    folds, exact = write_folds(daquar, here), here / "exact.zarr"
    for name, options in ({"exact": ()} | STORES).items():
        where = ("--images", daquar / "images", "--features", here / f"{name}.zarr")
        pipeline("extract", *where, *NETWORK, *EXACT, *options)
    pairs = defaultdict(list)  # each shortcut's results, with and without it
    for seed in range(SEEDS):
        train = ("train", "--data", folds[seed], "--features", exact, *RECIPE)
        run = here / f"default-{seed}"
        pipeline(*train, "--seed", seed, "--run", run)
        usual = _answers(run, exact)
        for name in STORES:
            pairs[name].append((_answers(run, here / f"{name}.zarr"), usual))
        pairs["bf16 answering"].append((usual, _answers(run, exact, exact=True)))
        for name, setting in TRAININGS.items():
            other = here / f"{setting}-{seed}"
            pipeline(*train, "--seed", seed, "--run", other, "--set", setting)
            pairs[name].append((usual, _answers(other, exact)))
    for name, results in pairs.items():
        changed = np.concatenate([short[0] != long[0] for short, long in results])
        gains = 100 * np.concatenate([short[1] - long[1] for short, long in results])
        print(
            f"{name}: {changed.mean():.1%} of {len(changed):,} answers change; accuracy "
            f"{gains.mean():+.2f} ± {gains.std() / len(gains) ** 0.5:.2f} (standard error)"
        )
