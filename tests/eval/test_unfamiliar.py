"""A model says when a picture or a question is unlike its training, however it is asked."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import normalize

import pipeline
from pipeline.inference import familiarity
from tests.support.kinds import train_kind
from tests.support.project import SMALL, invoke, ok, refused, write_project
from tests.support.server import send, serving
from tests.support.tables import read_rows

pytestmark = pytest.mark.usefixtures("two_members")
OWN, OTHER = "What color is it?", "Лёгкие здоровы?"
ROWS = [
    ("1.png", OWN, []),
    ("noise.png", OWN, ["picture"]),
    ("1.png", OTHER, ["question"]),
    ("noise.png", "qzx vkwp jjr", ["picture", "question"]),
]


def write_odd_rows():
    noise = np.random.default_rng(0).integers(0, 2, (8, 8, 3), np.uint8) * 255
    Image.fromarray(noise).save("images/noise.png")
    with Path("odd.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(image, question, "red") for image, question, _ in ROWS]
        csv.writer(file).writerows([("image", "question", "answer"), *rows])


@pytest.mark.parametrize("kind", ["relation", "siglip-summary", "fit"])
def test_every_way_of_asking_says_so(tmp_path, tiny, kind):
    write_project(tmp_path)
    run = train_kind(kind, tiny)
    write_odd_rows()
    assert [*run.rglob("familiarity.*")] == [run / "familiarity.safetensors"]
    assert ok("eval", "--run", run, "--split", "test")["unfamiliar"]["rows"] == 0
    ok("pack", "--run", run, "--output", "model.vqa")
    expected, counts = [kinds for *_, kinds in ROWS], {"rows": 3, "picture": 2, "question": 2}
    pairs = [(Path("images", image), question) for image, question, _ in ROWS]
    for source in (run, "model.vqa"):
        model, table = pipeline.load_run(source), ("--images", "images", "--data", "odd.csv")
        assert [one.unfamiliar for one in model.ask(*zip(*pairs, strict=True))] == expected
        with serving(source) as port:
            served = [send(port, image=image, question=text)[1] for image, text in pairs]
        asked = [ok("ask", *pair, "--run", source) for pair in pairs]
        rows = model.predict(*zip(*pairs, strict=True))
        listed = [row | {"unfamiliar": row["unfamiliar"].split()} for row in rows]
        for replies in (served, asked, listed):
            assert [reply["unfamiliar"] for reply in replies] == expected
            assert [reply["confidence"] is None for reply in replies] == [*map(bool, expected)]
            assert all(reply["prediction"] for reply in replies)

        options = ("--run", source, "--output", "out.csv", "--min-confidence", 0.01)
        done, rows = ok("predict", *table, *options), read_rows("out.csv")
        assert (done["unsure"], done["unfamiliar"]) == (3, counts)
        assert [(row["unfamiliar"] or "").split() for row in rows] == expected
        assert [not row["prediction"] for row in rows] == [*map(bool, expected)]
        assert ok("eval", *table, "--run", source)["unfamiliar"] == counts


def test_ask_shows_no_percentage(small):
    write_odd_rows()
    assert "%" in invoke("ask", "images/1.png", OWN).stdout
    shown = invoke("ask", "images/noise.png", OWN, "--min-confidence", 0.1).stdout
    assert shown.startswith("Not sure. The picture is unlike") and "%" not in shown


def test_a_damaged_file_is_refused_and_made_again(project):
    write_odd_rows()
    ok("train", *SMALL, "--epochs", 1)
    file = Path("runs/default/familiarity.safetensors")
    shutil.copy(file, "kept")
    file.write_bytes(file.read_bytes()[:-9])
    assert "Repeat the command that trained" in refused("ask", "images/noise.png", OWN)
    ok("train", *SMALL, "--epochs", 1)
    assert file.read_bytes() == Path("kept").read_bytes()


@given(st.integers(5, 120), st.integers(0, 3), st.integers(0, 99))
def test_no_training_vector_can_be_read_back(count, outliers, seed):
    """Even with fewer vectors than dimensions, and with some that stand far from the rest."""
    torch.manual_seed(seed)
    vectors = torch.randn(count, 256) + 3 * torch.randn(256)
    vectors[:outliers] = torch.randn(outliers, 256)
    each = torch.arange(count)
    gaussian, _ = familiarity._cross_validated(vectors, each, each % 5)
    centred = normalize(normalize(vectors) - gaussian["mean"])
    basis = torch.linalg.qr(gaussian["axes"].float().T).Q
    assert (centred @ basis).square().sum(1).max() < 0.75  # it is 1 for a full covariance


def test_one_rare_question_among_common_ones_leaves_no_trace():
    """Whoever guesses the common ones could take them from the mean."""
    torch.manual_seed(0)
    vectors, each = torch.randn(23, 64), torch.arange(23)
    gaussian, _ = familiarity._cross_validated(vectors, each, each.clamp_max(20), each < 20)
    assert torch.allclose(gaussian["mean"], normalize(vectors[:20]).mean(0))


def test_topics_tell_what_lies_between_them_and_keep_no_picture_s_questions():
    torch.manual_seed(0)
    themes, each = torch.randn(41, 64), torch.arange(1230)
    vectors = themes[each // 30] + 0.3 * torch.randn(len(each), 64)
    pictures = each.clamp_max(1200)  # the last theme was asked of one picture only
    gaussian, held = familiarity._cross_validated(vectors, each, pictures, each < 0)
    limit = held[:1200].quantile(0.97)
    assert (familiarity.distances(themes[:20] + themes[20:40], gaussian) > limit).sum() >= 18
    private = normalize(normalize(themes[40:]) - gaussian["mean"])
    assert (private @ gaussian["topics"].float().T).max() < 0.7
    found = familiarity.question_distances(torch.tensor([0, 0.1, 1]), None, {"new_word": 0.5})
    assert found.tolist() == [0, 0.5, 1]
