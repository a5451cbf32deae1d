"""From a picture and a question to an answer."""

from pathlib import Path

from benchmarks import photos
from benchmarks.bench import Bench, show, stock
from benchmarks.processes import pipeline, python
from benchmarks.questions import read_table, write_table
from benchmarks.training import beyond

DAQUAR_PER_IMAGE = 8.6


def questions_on(bench: Bench, images: int) -> tuple[Path, list[tuple[str, ...]]]:
    """A folder, and all the questions about so many of its pictures."""
    if bench.real and bench.originals:
        rows = read_table(bench.real / "train.csv")
        names = list(dict.fromkeys(row[0] for row in rows))
        chosen = set(names[:: max(1, len(names) // images)][:images])
        return bench.originals, [row for row in rows if row[0] in chosen]
    made = bench.table(images, DAQUAR_PER_IMAGE)
    return bench.photos(images), read_table(made / "train.csv") + read_table(made / "val.csv")


def blip(bench: Bench) -> None:
    """`predict` with BLIP's prior, from pixels, beside transformers' `generate`."""
    images, run = bench.sized(24, 1_000), bench.small_run("blip")
    (folder, rows), output = questions_on(bench, images), bench.work / "predicted.csv"
    one, table = (write_table(bench.work / f"{n}-rows.csv", rows[:n]) for n in (1, len(rows)))
    fewer = ("--rows", 512 if bench.device["gpu"] else 8)

    def seconds(data: Path) -> float:
        output.unlink(missing_ok=True)
        where = ("--images", folder, "--data", data, "--output", output)
        return pipeline("predict", *where, "--run", run).seconds

    def measure() -> dict[str, float]:
        whole = seconds(table)
        return {
            "stock": stock("pretrained", "answer", bench.blip, table, folder, *fewer),
            "whole process": len(rows) / whole,
            "after start-up": beyond(len(rows) - 1, whole, seconds(one)),
        }

    title = f"BLIP's answers to {len(rows):,} questions about {images:,} pictures"
    show(title, bench.repeated(measure), "questions/s", 2)


def ask(bench: Bench) -> None:
    """One question, as a whole process, beside `import torch`."""
    asked = ("ask", bench.photos(8) / photos.name(0), "What is on the table?", "--run")
    runs = {encoder: bench.small_run(encoder) for encoder in ("resnet", "siglip")}

    def measure() -> dict[str, float]:
        ours = {encoder: pipeline(*asked, run).seconds for encoder, run in runs.items()}
        return {"stock import of torch": python("-c", "import torch").seconds} | ours

    show("ask", bench.repeated(measure), "s", 2)
