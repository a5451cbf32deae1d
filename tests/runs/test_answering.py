import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from pipeline.inference.calibration import steady_loss, temperature_for
from pipeline.runs.folder import Position
from pipeline.system.cache import Cache
from tests.support.project import SMALL, ok


def test_unseen_words_get_vectors_from_the_run_alone(trained, monkeypatch):
    monkeypatch.setattr("pipeline.text.pieces.fetch", None)
    run = pipeline.load_run("runs/default")
    words = ("giraffe", "tuberculoma", "colour", "color")
    explained = run.explain("images/0.png", [f"What {word} is it?" for word in words], top=5)
    chances = np.array([[a.probability for a in sorted(e.answers, key=str)] for e in explained])
    gaps = np.abs(chances[:3] - chances[3]).sum(1)
    assert np.abs(chances[0] - chances[1]).sum() > 1e-4
    assert gaps[2] < gaps[:2].min()
    assert [e.unknown_words for e in explained] == [[]] * 4


def test_words_without_a_vector_are_named(project):
    ok("train", *SMALL, "--epochs", 1)
    (explained,) = pipeline.load_run("runs/default").explain("images/0.png", "Is it a giraffe?")
    assert explained.unknown_words == ["a", "giraffe"]


def test_choices_bound_the_answer_in_validation_and_eval(project):
    rows = [line.split(",") for line in Path("val.csv").read_text().splitlines()[1:]]
    records = [
        {"image": i, "question": q, "answer": a, "choices": [a.upper(), "teal"] if n % 3 else []}
        for n, (i, q, a) in enumerate(rows)
    ]
    Path("val.csv").unlink()
    Path("val.json").write_text(json.dumps(records))
    history = ok("train", *SMALL, "--epochs", 1)["epochs"]
    scores = ok("eval")
    results = json.loads(Path(scores["results"]).read_text())
    assert scores["overall"] == history[0]["val_accuracy"]
    for record, result in zip(records, results, strict=True):
        assert (
            result["answer"] == record["choices"][0]
            if record["choices"]
            else result["answer"].islower()
        )


@pytest.mark.parametrize("sharpened", [0.5, 3.0])
def test_the_temperature_undoes_miscalibration(sharpened):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 8)
    scores = torch.eye(8)[torch.multinomial(logits.softmax(1), 1)[:, 0]]
    assert temperature_for(logits * sharpened, scores) == pytest.approx(sharpened, rel=0.1)
    assert steady_loss(logits * sharpened, scores) == pytest.approx(
        steady_loss(logits, scores), 0.01
    )


def test_a_few_right_answers_do_not_buy_certainty():
    logits = torch.tensor([[1.0, 0.0]] * 4)
    assert 0.4 < temperature_for(logits, (logits > 0).float()) < 1


def test_a_lucky_early_epoch_does_not_stop_a_run_that_still_learns():
    def history(losses):
        scores = zip([60, 50, 52, 55], losses, strict=False)
        return [
            {"epoch": n, "val_accuracy": a, "val_loss": x} for n, (a, x) in enumerate(scores, 1)
        ]

    assert not Position(history([2, 1.8, 1.6, 1.5])).has_stalled(30, 3)
    assert Position(history([2, 2, 1.995, 2.1])).has_stalled(30, 3)
    risen = Position(history([2, 2.1]))
    assert risen.has_stalled(30, 4, is_member=True) and not risen.has_stalled(30, 4)
    assert not Position(history([2, 2.01])).has_stalled(30, 4, is_member=True)


def test_a_cache_keeps_rows_and_never_returns_a_damaged_one(tmp_path):
    values, keys = torch.arange(600.0).view(3, 200), [5, -(2**63), 7]
    Cache([tmp_path / "absent/too/deep", tmp_path], "rows").put(keys, values)
    cache = Cache([tmp_path], "rows")
    assert torch.equal(cache.get([7, 5, 7]), values[[2, 0, 2]])
    assert cache.missing([1, *keys]) == [0]
    file, row = tmp_path / "rows.sqlite", values[2].half().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, row[:-1] + b"\0"))
    assert Cache([tmp_path], "rows").missing(keys) == [2]
    file.write_bytes(b"no database" * 100)
    assert Cache([tmp_path], "rows").missing(keys) == [0, 1, 2]
