"""How many of the labels that the report disputes are wrong ones that were planted.

    python -m benchmarks.flipped_labels DATA OUTPUT

DATA has images/, train.csv and val.csv. A planted label is another answer that the data gives to
the same question, such as no for yes, so its wording does not give it away.
"""

import csv
import random
import sys
from collections import defaultdict
from pathlib import Path

import pipeline
from pipeline.questions.answers import answer_class
from pipeline.report.api import report

SHARE, SEED = 0.05, 0


def main(data: Path, output: Path) -> None:
    tables = {}
    for name in ("train.csv", "val.csv"):
        with (data / name).open(encoding="utf-8", newline="") as file:
            tables[name] = list(csv.DictReader(file))
    rows = {(name, at): row for name, table in tables.items() for at, row in enumerate(table, 2)}
    given = defaultdict[str, list[str]](list)
    for row in rows.values():
        closed = answer_class(row["answer"]) in ("yes", "no")
        given[row["question"]] += ["Yes", "No"] if closed else [row["answer"]]
    every, chance = [row["answer"] for row in rows.values()], random.Random(SEED)
    flipped = chance.sample(sorted(rows), round(SHARE * len(rows)))
    for row in map(rows.__getitem__, flipped):
        right = answer_class(row["answer"])
        others = (
            [a for a in some if answer_class(a) != right]
            for some in (given[row["question"]], every)
        )
        row["answer"] = chance.choice(next(filter(None, others)))
    output.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with (output / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([table[0], *(row.values() for row in table)])
    pipeline.fit(data / "images", data=output, run=output / "runs/flipped")
    disputed = report(output / "runs/flipped")["disputed"]
    found = [(one["file"], one["row"]) in flipped for one in disputed]
    print(f"Flipped {len(flipped)} of {len(rows)} labels.")
    for count in (20, len(found)):
        print(f"Of the {count} most firmly disputed, {sum(found[:count])} are those.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
