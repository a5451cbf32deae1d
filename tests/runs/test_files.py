"""Damage to a run is noticed and can be mended, and no file of the user's is replaced."""

import json
import signal
from pathlib import Path

import pytest

from pipeline.training.loop import Trainer
from tests.support.project import SMALL, invoke, ok, refused
from tests.training.test_training import same_weights

RUN = Path("runs/default")
ASK = ("ask", "images/0.png", "What color is the giraffe?")


def flip(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 8] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("name", "damage", "command"),
    [
        ("best.safetensors", flip, ("eval",)),
        ("best.safetensors", Path.unlink, ("eval",)),
        ("vocabulary.json", flip, ("eval",)),
        ("trained_on.safetensors", flip, ("eval",)),
        ("backbone.safetensors", flip, ASK),
        ("pieces.safetensors", cut, ASK),
        ("word_vectors.safetensors", flip, None),
        ("metrics.jsonl", cut, None),
    ],
)
def test_damage_is_named_and_the_training_command_mends_it(trained, name, damage, command):
    whole = (RUN / name).read_bytes()
    damage(RUN / name)
    if command:
        assert name in (message := refused(*command))
        assert "Repeat the command" in message
    else:
        assert ok("eval")["finished"]
    assert len(ok("train")["epochs"]) == 6
    assert (RUN / name).read_bytes() == whole


def test_a_changed_run_json_is_refused(trained):
    file = RUN / "run.json"
    file.write_text(file.read_text().replace('"top_k": 100', '"top_k": 10'))
    assert "checksum" in refused("eval")


def test_without_its_checkpoint_a_run_answers_and_can_start_over(project):
    train = ("train", *SMALL, "--epochs")
    ok(*train, 2, "--run", "unbroken")
    ok(*train, 1)
    flip(RUN / "last.safetensors")
    assert ok("eval")["overall"] == ok(*train, 1)["epochs"][0]["val_accuracy"]
    assert "delete runs/default/best.safetensors" in refused(*train, 2)
    (RUN / "best.safetensors").unlink()
    ok(*train, 2)
    assert same_weights(RUN / "last.safetensors", "unbroken/last.safetensors")


def test_an_unfinished_run_is_called_so(project, monkeypatch):
    close = Trainer._close_epoch

    def stopped(self):
        signal.raise_signal(signal.SIGTERM)
        close(self)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_close_epoch", stopped)
        refused("train", *SMALL, "--epochs", 2)
    assert "unfinished" in invoke("eval").stderr
    ok("train", *SMALL)
    assert ok("eval")["warnings"] == []


def test_an_output_replaces_only_its_own_like(trained):
    questions = Path("val.csv").read_bytes()
    assert "would replace" in refused("eval", "--output", "val.csv")
    assert Path("val.csv").read_bytes() == questions
    for _ in range(2):
        ok("eval", "--output", "out.json")
    assert "answers to 'val'" in refused("eval", "--split", "test", "--output", "out.json")
    Path("out.json").write_text(json.dumps([{"question_id": 1, "answer": "mine"}]))
    assert "has been changed" in refused("eval", "--output", "out.json")
