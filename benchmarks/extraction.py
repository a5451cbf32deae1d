"""`extract` beside the stock recipes."""

import shutil
from pathlib import Path

from benchmarks import photos
from benchmarks.bench import Bench, show, span, stock
from benchmarks.processes import pipeline
from benchmarks.questions import write_table

TRIVIAL = ("--backbone", "resnet18", "--weights", "random", "--stage", 1, "--size", 32)
REDUCED, INT8 = ("--decode", "reduced"), ("--precision", "int8")


def _rates(bench: Bench, folder: Path, encoder: str, *options: str) -> dict[str, float]:
    where = ("--images", folder, "--features", bench.fresh("timed.zarr"))
    timed = pipeline("extract", *where, *bench.encoder(encoder), *options)
    name, count = " ".join((encoder, *options)), timed.result["extracted"]
    return {
        f"{name}, whole process": count / timed.seconds,
        f"{name}, after start-up": count / timed.result["seconds"],
    }


def _has_int8(bench: Bench, encoder: str) -> bool:
    """Whether this device takes the option: the ResNets' integer kernels need more of a CPU."""
    where = ("--images", bench.photos(8), "--features", bench.fresh("timed.zarr"))
    try:
        pipeline("extract", *where, *bench.encoder(encoder), *INT8)
    except SystemExit as refusal:
        print(f"no {encoder} in int8: {str(refusal).splitlines()[-1]}")
        return False
    return True


def resnet(bench: Bench) -> None:
    """ResNet-50's extraction. The stock recipe's start-up is not counted."""
    count, on_gpu = bench.sized(600, 20_000), bench.device["gpu"]
    # On a GPU a short job would be mostly the start of the loader's processes.
    folder, fewer = bench.photos(count), bench.photos(count if on_gpu else max(8, count // 5))
    bench.store(8)  # any download is not timed
    variants = [(), *([REDUCED] if on_gpu else [INT8] if _has_int8(bench, "resnet") else [])]

    def measure() -> dict[str, float]:
        rates = {"stock": stock("extract", "tuned", fewer)}
        for options in variants:
            rates |= _rates(bench, folder, "resnet", *options)
        return rates

    show(f"extract {count:,} photos", bench.repeated(measure), "images/s")


def siglip(bench: Bench) -> None:
    """SigLIP's extraction. The stock recipes' start-up is not counted."""
    count, on_gpu = bench.sized(160, 10_000), bench.device["gpu"]
    folder, fewer = bench.photos(count), min(count, 1024 if on_gpu else 32)
    table = write_table(bench.work / "rows.csv", [(photos.name(n), "", "") for n in range(fewer)])
    bench.store(8, "siglip")

    def measure() -> dict[str, float]:
        rates = {
            "stock": stock("pretrained", "encode", bench.siglip, table, folder, "--rows", fewer)
        }
        if not (on_gpu or bench.avx2):  # nothing holds ONNX Runtime to AVX2
            rates["stock ONNX"] = stock("onnx_runtime", bench.siglip, bench.work / "siglip.onnx")
        return rates | _rates(bench, folder, "siglip")

    show(f"extract {count:,} photos", bench.repeated(measure), "images/s", 2)


def encoders(bench: Bench) -> None:
    """DINOv2's and BLIP's extraction."""
    count = bench.sized(48, 5_000)
    for encoder in ("dinov2", "blip"):
        bench.store(8, encoder)
        figures = bench.repeated(lambda e=encoder: _rates(bench, bench.photos(count), e))
        show(f"extract {count:,} photos", figures, "images/s", 2)


def phone(bench: Bench) -> None:
    """12-megapixel photos, with and without --decode reduced."""
    count = bench.sized(64, 1_000)
    folder = bench.photos(count, photos.PHONE)
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / count / 1e6
    bench.store(8)

    def measure() -> dict[str, float]:
        rates = {"stock": stock("extract", "tuned", bench.photos(count // 4 + 1, photos.PHONE))}
        return rates | _rates(bench, folder, "resnet") | _rates(bench, folder, "resnet", *REDUCED)

    title = f"extract {count:,} photos of 12 megapixels and {megabytes:.1f} MB"
    show(title, bench.repeated(measure), "images/s")


def update(bench: Bench) -> None:
    """One new photo in a store of 100,000, whose features are small stand-ins."""
    count = bench.images or 100_000
    folder, whole = bench.dots(count), bench.work / f"dots-{count}.zarr"
    new, command = folder / "new.jpg", ("extract", "--images", folder, *TRIVIAL, "--features")
    new.unlink(missing_ok=True)
    pipeline(*command, whole)
    shutil.copy(bench.photos(8) / photos.name(0), new)

    def measure() -> dict[str, float]:
        timed = pipeline(*command, shutil.copytree(whole, bench.fresh("timed.zarr")))
        if timed.result["extracted"] != 1:
            raise SystemExit(f"Expected one new photo, and got {timed.result}.")
        return {"seconds": timed.seconds}

    try:
        seconds = bench.repeated(measure)["seconds"]
    finally:
        new.unlink()
    print(f"extract one new photo into a store of {count:,}: {span(seconds)} s", flush=True)
