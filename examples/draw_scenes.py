"""Draw the walk-through's pictures and questions: python examples/draw_scenes.py FOLDER"""

import csv
import random
import sys
from pathlib import Path

from pipeline.cli.demo.scenes import arrange, draw, questions

SCENES = {"train": 160, "val": 30, "test": 30, "new": 3}


def write(folder: Path, counts: dict[str, int]) -> None:
    """Each split's pictures go into images/, and its questions into a table. new/ has no table."""
    for split, count in counts.items():
        pictures = folder / ("new" if split == "new" else "images")
        pictures.mkdir(parents=True, exist_ok=True)
        rows = [("image", "question", "answer", "question_type")]
        for number in range(count):
            name = f"{split}-{number}.png"
            chance = random.Random(name)
            things = arrange(chance)
            draw(things, chance).save(pictures / name)
            rows += [(name, q.text, q.answer, q.question_type) for q in questions(things, chance)]
        if split != "new":
            with (folder / f"{split}.csv").open("w", newline="") as table:
                csv.writer(table).writerows(rows)


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a folder that does not exist yet: python examples/draw_scenes.py scenes")
    write(Path(sys.argv[1]), SCENES)
