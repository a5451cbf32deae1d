from pathlib import Path

import numpy as np

import pipeline
from pipeline.cli.demo import command
from pipeline.cli.demo.data import image_path, scenes
from pipeline.cli.demo.scenes import CELLS
from tests.support.project import ok, refused, settings


def test_the_demo_uses_the_picture_and_looks_at_the_asked_object(monkeypatch):
    run, narrow = command._run, settings(scales=7, classifier_width=128, visual_relations="false")
    monkeypatch.setattr(command, "EPOCHS", 9)  # these make it quicker
    monkeypatch.setattr(
        command, "_run", lambda *words: run(*words, *narrow * (words[1] == "train"))
    )
    result = ok("demo", "--scenes", 750)
    assert result["overall"] > result["question_only"]["overall"] + 25

    asked = [
        (image_path(Path("demo"), "val", image_id), question)
        for image_id, _, questions in scenes("val", 150)
        for question in questions
        if question.question_type in ("color", "shape")
    ]
    run = pipeline.load_run("demo/runs/default")
    explained = run.explain([path for path, _ in asked], [question.text for _, question in asked])
    hits = []
    for (_, question), explanation in zip(asked, explained, strict=True):
        side = len(explanation.attention) // CELLS
        by_cell = explanation.attention.reshape(CELLS, side, CELLS, side).sum((1, 3))
        row, column = divmod(by_cell.argmax(), CELLS)
        hits.append((column, row) == question.about.cell)
    # Chance is one cell in nine, or about a third for a model that looks at any of the things.
    assert np.mean(hits) > 0.5


def test_the_demo_never_writes_over_real_data():
    Path("mine/vqa").mkdir(parents=True)
    assert "other files" in refused("demo", "--folder", "mine")
