"""Lay SLAKE's English questions out as a study whose data arrives in two batches.

    python slake_in_two_batches.py QUESTIONS PICTURES OUTPUT

QUESTIONS has SLAKE's train.json, validate.json and test.json, and PICTURES its xmlab folders.
"""

import csv
import json
import shutil
import sys
from pathlib import Path

COLUMNS = ("img_name", "question", "answer", "answer_type", "modality", "location")


def write(questions: Path, pictures: Path, output: Path) -> None:
    batches: dict[str, list[list[str]]] = {"first": [], "later": []}
    for part in ("train", "validate", "test"):
        rows = json.loads((questions / f"{part}.json").read_bytes())
        rows = [row for row in rows if row["q_lang"] == "en" and row["answer"]]
        later = set(sorted({row["img_name"] for row in rows})[::2]) if part == "train" else set()
        for row in rows:
            name = "later" if row["img_name"] in later else "first"
            batches[name].append([*(row[column] for column in COLUMNS), part])
    for name, rows in batches.items():
        for picture in {row[0] for row in rows}:
            (output / name / picture).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(pictures / picture, output / name / picture)
        with (output / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            numbered = ([number, *row] for number, row in enumerate(rows, 1))
            table = [["qid", *COLUMNS, "part"], *numbered]
            csv.writer(file).writerows(table if name == "first" else (row[:-1] for row in table))


if __name__ == "__main__":
    write(*map(Path, sys.argv[1:]))
