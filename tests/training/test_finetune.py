import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.encoders.resnet.weights import load_weights
from pipeline.training.loop import Trainer
from tests.support import reference
from tests.support.project import TINY, ok, refused, relative_error

FINETUNE = ("finetune", "--images", "images", *TINY, "--blocks", "2:2", "--epochs", 1)
FAST = ("--set", "learning_rate=0.01")
TUNED = ("extract", "--images", "images", "--attention", "runs/attention")


def test_the_full_recipe(project):
    result = ok(*FINETUNE, *FAST)
    assert result["attention_parameters"] == 1.25 * 128**2 + 1
    assert result["gamma"]["2:2"] != 0
    weights = load_weights("resnet18", "random")

    assert "attention: has None" in refused(*TUNED)
    assert "size: has 32" in refused(*TUNED, "--size", 64)
    assert "--stage" in refused(*TUNED, "--stage", 1)
    Path("features.zarr").rename("plain.zarr")
    assert ok(*TUNED, "--precision", "fp32", "--storage", "float16")["extracted"] == 24
    layer = pipeline.load_run("runs/attention").ensemble.members[0].backbone.blocks["2:2"].attention
    pixels = torch.tensor(np.asarray(Image.open("images/5.png").resize((32, 32), Image.BILINEAR)))[
        None
    ]
    cached = pipeline.FeatureStore.open("features.zarr").read(["5.png"])
    with torch.no_grad():
        tuned = reference.resnet("resnet18", weights, 2, pixels, {(2, 2): layer})
        plain = reference.resnet("resnet18", weights, 2, pixels)
    assert relative_error(cached, tuned) < 5e-4 < relative_error(cached, plain)

    ok("train", "--epochs", 1)
    assert ok("ask", "images/5.png", "What color is it?")["answers"]
    assert "no self-attention" in refused(*TUNED[:-1], "runs/default")
    assert "blocks: has 2:2, asked for 2:1" in refused(*FINETUNE, "--blocks", "2:1")
    assert "size: has 32" in refused(*FINETUNE, *FAST, "--size", 64)


@pytest.mark.parametrize(("modulation", "model"), [("gamma", "updown"), ("beta", "relation")])
def test_a_modulated_run_answers_but_cannot_be_cached(project, modulation, model):
    arguments = ("--modulation", modulation, "--blocks", "1:1+2:2", "--set", f"model={model}")
    history = ok(*FINETUNE, *arguments)["epochs"]
    scores = ok("eval", "--run", "runs/attention")
    assert scores["overall"] == history[0]["val_accuracy"]
    rows = [line.split(",") for line in Path("val.csv").read_text().splitlines()[1:]]
    asked = pipeline.load_run("runs/attention").ask(
        [f"images/{row[0]}" for row in rows], [row[1] for row in rows]
    )
    evaluated = json.loads(Path(scores["results"]).read_text())
    assert [a[0]["answer"] for a in asked] == [record["answer"] for record in evaluated]
    assert "depend on the question" in refused(*TUNED, "--features", "tuned.zarr")


def test_training_changes_the_attention_and_nothing_of_the_resnet(project, monkeypatch):
    train, seen = Trainer.train, []

    def tensors(trainer):
        backbone = trainer.state.network.backbone
        return {k: v.clone() for k, v in (*backbone.named_parameters(), *backbone.named_buffers())}

    def watched(self):
        before, position = tensors(self), train(self)
        seen.extend([before, tensors(self)])
        return position

    monkeypatch.setattr(Trainer, "train", watched)
    ok(*FINETUNE, *FAST)
    before, after = seen
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".attention." in name}
    assert len(changed) == 4 < len(before) - 4


def test_unmodulated_attention_runs_once_an_image(project, monkeypatch):
    seen, forward = [], SelfAttention.forward

    def counting(self, x, condition):
        seen.append(len(x))
        return forward(self, x, condition)

    monkeypatch.setattr(SelfAttention, "forward", counting)
    ok(*FINETUNE, "--set", "batch_size=45", "--set", "group_size=3")
    # Calibration, the one step, validation and the card. Train has 45 questions, and val has 18.
    assert seen == [15, 15, 6, 6]
