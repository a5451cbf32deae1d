"""Whatever `predict` writes scores as its run does."""

import csv
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support.project import SMALL, invoke, ok

ODD = {"red": "+", "green": "-", "blue": "'=1", "yes": "007", "no": '"a" \t["b"]'}
COLUMNS = ("--columns", "image=Foto,question=Frage")


def rows_of(file):
    with Path(file).open(newline="") as text:
        return list(csv.reader(text))[1:]


@pytest.fixture(scope="module")
def odd_run(extracted_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    shutil.copytree(extracted_once, folder, dirs_exist_ok=True)
    for file in folder.glob("*.csv"):
        rows = [(image, f"-{question}", ODD[answer]) for image, question, answer in rows_of(file)]
        rows += [("0.png", "w " * 101, "+"), ("", "Which?", "+"), ("0.png", "Which?", "")]
        with file.open("w", newline="") as text:
            csv.writer(text).writerows([("Foto", "Frage", "answer"), *rows])
    places = ("--data", folder, "--features", folder / "features.zarr", "--run", folder / "run")
    assert ok("train", *places, *COLUMNS, *SMALL, "--epochs", 6)["too_long"] == 2
    return folder


@pytest.mark.parametrize("inside", [False, True], ids=["files", "embedded"])
@pytest.mark.parametrize("form", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_every_format_scores_as_the_run(odd_run, form, inside):
    data, images, run = odd_run / "val.csv", odd_run / "images", ("--run", odd_run / "run")
    own = ok("eval", *run)
    assert own["overall"] > 50 and (own["too_long"], own["no_picture"], own["blank"]) == (1, 1, 1)
    if inside:
        names, questions, answers = zip(*rows_of(data), strict=True)
        held = [(images / name).read_bytes() if name else None for name in names]
        data = images = Path("new.parquet")
        pq.write_table(pa.table({"Foto": held, "Frage": questions, "answer": answers}), data)
    invoke("predict", *run, "--data", data, "--images", images, "--output", f"p.{form}")
    scores = pipeline.score(f"p.{form}", data, columns=COLUMNS[1])
    assert (scores["overall"], scores["questions"]) == (own["overall"], own["questions"])
