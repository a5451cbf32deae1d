"""`fit` learns from val too, so a score on val must come from the members that held it out."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.runs.folder import TRAINED_ON, open_run
from tests.support.project import ok, settings, write_pictures

COUNTS = {"train": 24, "val": 24}


@pytest.fixture
def memorised(tiny):
    """Each question has a word of its own and a random answer, which only memory can give."""
    chance, pixels = random.Random(0), np.random.default_rng(0)
    Path("images").mkdir()
    for split, count in COUNTS.items():
        rows = ["image,question,answer"]
        for name in (f"{split}{n}" for n in range(count)):
            Image.fromarray(pixels.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                f"images/{name}.png"
            )
            rows += [f"{name}.png,What is {name}{n}?,a{chance.randrange(10)}" for n in range(2)]
        Path(f"{split}.csv").write_text("\n".join(rows))
    # Without a held-out score to prefer an early epoch, every member keeps its last.
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32, epochs=12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "pipeline.runs.folder.Position.best_epoch", property(lambda p: len(p.history))
        )
        quick = settings(learning_rate=0.01, dropout=0, word_dropout=0)
        return ok("fit", "--images", "images", "--weights", tiny["siglip"], *small, *quick)


def test_val_is_learnt_from_and_never_scored_from_memory(memorised, float32):
    run = open_run(Path("runs/default"))
    seen = [set(member.tensors(TRAINED_ON)[0]["images"].tolist()) for member in run.members]
    assert len(set.union(*seen)) == sum(COUNTS.values())
    assert not set.intersection(*seen)

    rows = [line.split(",") for line in Path("val.csv").read_text().splitlines()[1:]]
    images, questions, answers = zip(*rows, strict=True)
    asked = pipeline.load_run("runs/default").predict([f"images/{i}" for i in images], questions)
    assert np.mean([row["prediction"] == a for row, a in zip(asked, answers, strict=True)]) > 0.6

    scored = ok("eval")
    assert scored["overall"] == memorised["overall"] < 30  # chance is 10
    assert (scored["trained_on"], scored["warnings"]) == (0, [])
    assert ok("eval", "--split", "train")["trained_on"] == 2 * COUNTS["train"]
    shutil.copy("val.csv", "renamed.csv")
    assert ok("eval", "--data", "renamed.csv")["overall"] == scored["overall"]
    shutil.rmtree(next(Path("runs").glob("*.zarr")))
    assert ok("eval", "--images", "images")["overall"] == scored["overall"]

    with Image.open("images/val0.png") as picture:
        picture.resize((9, 9)).save("images/val0.png")
    assert "edited copies" in ok("eval", "--images", "images")["warnings"][0]


def test_an_answer_that_only_its_own_question_has_is_never_right_when_held_out(tiny, monkeypatch):
    """The members share all the answers, and here each question even offers its own."""
    Path("images").mkdir()
    for split, first in (("train", 0), ("val", 8)):
        for n in range(first, first + 8):
            Image.new("RGB", (8, 8), (n * 15, 0, 0)).save(f"images/{n}.png")
        rows = [f"{n}.png,Is it w{n} or not?,w{n}" for n in range(first, first + 8)]
        Path(f"{split}.csv").write_text("\n".join(["image,question,answer", *rows]))
    monkeypatch.setattr("pipeline.models.priors.OFFERED_BONUS", 20.0)
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=8, epochs=1)
    result = ok("fit", "--images", "images", "--weights", tiny["siglip"], *small)
    assert {result["overall"], *(one["overall"] for one in result["candidates"])} == {0}
    asked = pipeline.load_run("runs/default").ask("images/9.png", "Is it w9 or not?")
    assert asked[0].answer == "w9"


@pytest.mark.parametrize("val", [range(2, 12), range(2)], ids=["larger", "trained on"])
def test_the_question_alone_learns_from_the_same_rows_as_the_model(tiny, val, monkeypatch):
    monkeypatch.setattr("pipeline.fitting.candidates.PARTS", 2)
    write_pictures("images", 12)
    for split, numbers in (("train", range(2)), ("val", val), ("test", val)):
        rows = [f"{n}.png,Is it red?,{'yes' if n < 2 else 'no'}" for n in numbers]
        Path(f"{split}.csv").write_text("\n".join(["image,question,answer", *rows]))
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=8, epochs=1)
    result = ok("fit", "--images", "images", "--weights", tiny["siglip"], *small)
    assert result["gain"]["mean"] == ok("report")["gain"]["mean"] == 0
    assert ok("eval", "--run", "runs/default/question-only")["trained_on"] == 0
    assert "shares with val" in ok("eval", "--split", "test")["warnings"][0]
