"""This code beside another checkout of it, each making its own stores and runs."""

import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks import photos
from benchmarks.answering import questions_on
from benchmarks.bench import Bench, span
from benchmarks.processes import Timed, pipeline
from benchmarks.questions import write_table

HERE = Path(__file__).resolve().parents[1]
PICTURES = {"resnet": 1_200, "siglip": 240}
TRAIN_QUESTIONS, TRAIN_IMAGES, BLIP_IMAGES = 2_592, 600, 24


def release(bench: Bench) -> None:
    """Seconds beside the checkout that --against names."""
    sides = _sides(bench)
    folder, rows = questions_on(bench, BLIP_IMAGES)
    table = write_table(bench.work / "release-rows.csv", rows)
    vqa = bench.vqa(TRAIN_QUESTIONS, 100, TRAIN_IMAGES)

    def run(side: str, *arguments: object) -> Timed:
        return pipeline(*arguments, checkout=sides[side])

    def extract(side: str, encoder: str, count: int) -> tuple[Timed, Path]:
        store = bench.fresh(f"{side}-{encoder}-{count}.zarr")
        where = ("--images", bench.photos(count), "--features", store)
        return run(side, "extract", *where, *bench.encoder(encoder)), store

    def train(side: str, name: str, data: Path, store: Path, epochs: int) -> Timed:
        where = ("--data", data, "--features", store, "--run", bench.fresh(f"{side}-{name}"))
        return run(side, "train", *where, "--epochs", epochs)

    stores = {side: extract(side, "resnet", TRAIN_IMAGES)[1] for side in sides}
    for side in sides:
        for encoder in ("siglip", "blip"):
            train(side, encoder, bench.table(8), extract(side, encoder, 8)[1], 1)

    def seconds(side: str) -> dict[str, float]:
        found = {}
        for encoder, count in PICTURES.items():
            timed = extract(side, encoder, count)[0]
            found[f"extract {count:,} photos, {encoder}, whole process"] = timed.seconds
            found[f"extract {count:,} photos, {encoder}, after start-up"] = timed.result["seconds"]
        epoch = train(side, "resnet", vqa, stores[side], 2).result["epochs"][1]
        found["train, the steps of an epoch"] = TRAIN_QUESTIONS / epoch["questions_per_second"]
        (output := bench.work / f"{side}.csv").unlink(missing_ok=True)
        where = ("--images", folder.resolve(), "--data", table, "--output", output)
        blip = run(side, "predict", *where, "--run", bench.work / f"{side}-blip")
        found[f"predict {len(rows)} questions with BLIP, whole process"] = blip.seconds
        asked = ("ask", bench.photos(8) / photos.name(0), "What is on the table?", "--run")
        for encoder in ("resnet", "siglip", "blip"):
            found[f"ask, {encoder}"] = run(side, *asked, bench.work / f"{side}-{encoder}").seconds
        answering = blip.seconds - found["ask, blip"]
        return found | {f"predict {len(rows)} questions with BLIP, less one `ask`": answering}

    _compare(bench, seconds)


def fit(bench: Bench, best: bool = False) -> None:
    """The whole of `fit` beside the checkout that --against names. Needs --data."""
    if bench.real is None or bench.originals is None:
        raise SystemExit("This needs real questions: give --data and --photos.")
    sides, where = _sides(bench), ("--images", bench.originals.resolve())

    def seconds(side: str) -> dict[str, float]:
        given = (*where, "--data", bench.real.resolve(), "--run", bench.fresh("fitted") / "run")
        found = {"fit": pipeline("fit", *given, checkout=sides[side]).seconds}
        if best:
            more = pipeline("fit", *given, "--best", checkout=sides[side]).seconds
            found["fit, and then fit --best"] = found["fit"] + more
        return found

    _compare(bench, seconds)


def best(bench: Bench) -> None:
    """The same, and then `fit --best` on that run."""
    fit(bench, best=True)


def _sides(bench: Bench) -> dict[str, Path]:
    if bench.against is None:
        raise SystemExit("Name the other checkout with --against.")
    theirs = bench.against.resolve()
    if bench.avx2:  # release 0.3.0 would still choose bfloat16, and emulate it for hours
        theirs = shutil.copytree(theirs, bench.fresh("theirs"), ignore=shutil.ignore_patterns(".*"))
        file = theirs / "pipeline/system/devices.py"
        file.write_text(file.read_text().replace("torch.cpu._is_avx512_bf16_supported()", "False"))
    return {"theirs": theirs, "ours": HERE}


def _compare(bench: Bench, seconds: Callable[[str], dict[str, float]]) -> None:
    sides = ("theirs", "ours")
    turns = [{side: seconds(side) for side in sides} for _ in range(bench.repeats)]
    print(f"{'seconds':<56}{'theirs':>12}{'ours':>12}{'ours/theirs':>14}")
    for name in turns[0]["ours"]:
        theirs, ours = ([turn[side][name] for turn in turns] for side in sides)
        ratios = (a / b for a, b in zip(ours, theirs, strict=True))
        print(f"  {name:<54}{span(theirs):>12}{span(ours):>12}{span(ratios, 2):>14}", flush=True)
