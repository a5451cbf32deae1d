"""What each shortcut that changes numbers costs, on real questions."""

from pathlib import Path
from statistics import mean

from benchmarks.bench import Bench, span
from benchmarks.processes import pipeline

EXACT = ("--precision", "fp32", "--storage", "float16")
STORES = {
    "8-bit store": ("--storage", "uint8"),
    "reduced-scale decoding": ("--decode", "reduced"),
    "int8 extraction": ("--precision", "int8"),
}


def shortcuts(bench: Bench) -> None:
    """Accuracy on val with each shortcut in SigLIP's features, by seed. Needs --data."""
    if bench.real is None:
        raise SystemExit("shortcuts needs real questions: give --data and --photos.")
    here = bench.work / "shortcuts"
    half = {"bf16 extraction": ("--precision", "bf16")} if bench.device["mixed"] else {}

    def accuracy(store: Path, seed: int) -> float:
        run = ("--run", bench.fresh("run"))
        bench.trained("--data", bench.real, "--features", store, "--seed", seed, *run)
        return pipeline("eval", *run, "--split", "val").result["overall"]

    def accuracies(name: str, *options: str) -> list[float]:
        where = ("--images", bench.originals, "--features", store := here / f"{name}.zarr")
        pipeline("extract", *where, *bench.encoder("siglip"), *EXACT, *options)
        return [accuracy(store, seed) for seed in range(bench.repeats)]

    exact = accuracies("exact")
    print(
        f"accuracy with float32 features in a float16 store: {mean(exact):.2f} ({span(exact, 2)})"
    )
    for name, options in (STORES | half).items():
        gains = [a - b for a, b in zip(accuracies(name, *options), exact, strict=True)]
        print(
            f"  {name}: {mean(gains):+.2f}, from {min(gains):+.2f} to {max(gains):+.2f}", flush=True
        )
