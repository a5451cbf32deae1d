"""python -m benchmarks.onnx_folder: an ONNX folder beside its run, from pixels to answers."""

import csv
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.bench import show
from benchmarks.processes import pipeline

PATH = click.Path(exists=True, path_type=Path)


@click.command()
@click.option("--run", type=PATH, required=True, help="A run, or its pack.")
@click.option("--folder", type=PATH, required=True, help="What `pack --format onnx` made of it.")
@click.option("--python", type=PATH, required=True, help="One with the folder's requirements.")
@click.option("--data", type=PATH, required=True, help="A CSV: image, question and answer.")
@click.option("--images", type=PATH, required=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
def main(run: Path, folder: Path, python: Path, data: Path, images: Path, repeats: int) -> None:
    """Time whole processes, on the whole table and on one question, and score both."""
    with data.open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["image"])
    asked = [{"image": str(images.resolve() / r["image"]), "question": r["question"]} for r in rows]
    whole: dict[str, list[float]] = {"ONNX": [], "the run": []}
    one: dict[str, list[float]] = {"ONNX": [], "the run": []}

    def onnx(seconds: list[float], *arguments: str | Path) -> list[str]:
        began, command = time.perf_counter(), [python, folder / "answer.py", *arguments]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds.append(time.perf_counter() - began)
        return [json.loads(line)["prediction"] for line in printed.splitlines()]

    with TemporaryDirectory() as work:
        lines, ours, theirs = (Path(work, name) for name in ("in.jsonl", "onnx.csv", "run.csv"))
        lines.write_text("".join(f"{json.dumps(row)}\n" for row in asked))
        for _ in range(repeats):
            theirs.unlink(missing_ok=True)
            answers = onnx(whole["ONNX"], "--batch", lines)
            table = ("--images", images, "--data", data, "--output", theirs)
            whole["the run"].append(pipeline("predict", "--run", run, *table).seconds)
            onnx(one["ONNX"], *asked[0].values())
            one["the run"].append(pipeline("ask", *asked[0].values(), "--run", run).seconds)
        with theirs.open(encoding="utf-8-sig", newline="") as file:
            predicted = list(csv.DictReader(file))
        for row, answer in zip(sorted(predicted, key=lambda r: r["image"]), answers, strict=True):
            row["prediction"] = answer
        with ours.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(predicted[0]))
            writer.writeheader()
            writer.writerows(predicted)
        scores = {
            name: [pipeline("eval", "--results", results, "--data", data).result["overall"]]
            for name, results in (("ONNX", ours), ("the run", theirs))
        }
    pictures = len({row["image"] for row in rows})
    show(f"{len(rows):,} questions about {pictures:,} pictures", whole, "s")
    show("One question", one, "s")
    show("Score", scores, "%", 2)


if __name__ == "__main__":
    main()
