"""`fit` must take from the picture what only its layout tells, and so must its pack."""

import itertools
import random
from pathlib import Path

from PIL import Image

from pipeline.fitting import candidates
from tests.support.project import ok, settings

COLORS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (240, 220, 0),
}
CELL = 8  # a patch of the tiny encoder, whose pictures have 4×4


def scene(chance, name):
    """A row of two to four squares, anywhere. Return its questions, with their kinds."""
    colors, picture = chance.sample(list(COLORS), chance.randint(2, 4)), Image.new("RGB", (32, 32))
    top, left = chance.randrange(4) * CELL, chance.randint(0, 4 - len(colors)) * CELL
    for at, color in enumerate(colors):
        picture.paste(COLORS[color], (left + at * CELL, top, left + (at + 1) * CELL, top + CELL))
    picture.putpixel((0, 0), (chance.randrange(16),) * 3)
    picture.save(f"images/{name}")
    first, second = chance.choice(list(itertools.pairwise(colors)))
    return [
        f"{name},How many are there?,{len(colors)},count",
        f"{name},What is left of {second}?,{first},left",
        f"{name},What is right of {first}?,{second},right",
    ]


def test_fit_and_its_pack_learn_left_right_and_counts(tiny, monkeypatch):
    monkeypatch.setattr(candidates, "PARTS", 2)  # for speed
    chance = random.Random(0)
    Path("images").mkdir()
    for split, count in (("train", 420), ("val", 30), ("test", 60)):
        rows = [row for n in range(count) for row in scene(chance, f"{split}-{n}.png")]
        Path(f"{split}.csv").write_text("\n".join(["image,question,answer,question_type", *rows]))
    small = settings(
        sentence_encoder=tiny["sentence_encoder"], classifier_width=64, precision="fp32"
    )
    ok("fit", "--images", "images", "--weights", tiny["siglip"], "--precision", "fp32", *small)
    ok("pack", "--output", "model.vqa")
    run = ok("eval", "--split", "test")
    pack = ok("eval", "--split", "test", "--run", "model.vqa", "--images", "images")
    blind = ok("eval", "--split", "test", "--run", "runs/default/candidates/question-only")
    assert pack["perQuestionType"] == run["perQuestionType"]
    assert min(run["perQuestionType"].values()) > 90
    assert max(blind["perQuestionType"].values()) < 55
