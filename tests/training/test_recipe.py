"""Each part of the default recipe, seen in the weights that a run saves."""

import pytest
import torch
from safetensors.torch import load_file

from pipeline.training.loop import Trainer
from tests.support.project import SMALL, ok, settings

ONE_STEP = (*SMALL, *settings(batch_size=45, learning_rate=0.01), "--epochs", 1)


def trajectory(monkeypatch, *arguments):
    """The weights before the first step and after each."""
    update, seen = Trainer._update, []

    def keep(trainer):
        seen.append({k: v.detach().clone() for k, v in trainer.state.network.named_parameters()})

    def watched(self, step):
        if not seen:
            keep(self)
        update(self, step)
        keep(self)

    monkeypatch.setattr(Trainer, "_update", watched)
    ok("train", *arguments)
    return seen


def moved(before, after, name):
    """Adam's first step moves a weight by the learning rate."""
    return float((after[name] - before[name]).abs().max())


@pytest.mark.parametrize(("steps", "rate"), [(0, 0.01), (1, 0.01), (4, 0.0025)])
def test_the_rate_warms_up(project, monkeypatch, steps, rate):
    before, after = trajectory(monkeypatch, *ONE_STEP, *settings(warmup_steps=steps))
    assert moved(before, after, "top.output.weight") == pytest.approx(rate, rel=0.01)


def test_inner_rate_slows_the_inner_layers_alone(project, monkeypatch):
    before, after = trajectory(monkeypatch, *ONE_STEP, *settings(warmup_steps=0, inner_rate=0.1))
    inner = ("embedding.weight", "question.U_f.weight", "top.hidden.weight")
    outer = ("top.output.weight", "top.f_q.weight", "top.f_v.weight", "relations.scale")
    for names, rate in ((inner, 0.001), (outer, 0.01)):
        assert [moved(before, after, n) for n in names] == pytest.approx([rate] * len(names), 0.05)


@pytest.mark.parametrize("span", [0, 2])
def test_the_kept_weights_are_the_running_average(project, monkeypatch, span):
    recipe = settings(batch_size=3, average_steps=span)
    steps = [w["top.f_q.bias"] for w in trajectory(monkeypatch, *SMALL, *recipe, "--epochs", 1)]
    expected = steps[0]
    for step, weights in enumerate(steps[1:], 1):
        expected = expected.lerp(weights, min(1, 1 / min(span, step / 4)) if span else 1)
    kept = load_file("runs/default/best.safetensors")["top.f_q.bias"]
    torch.testing.assert_close(kept, expected)
    assert torch.equal(kept, steps[-1]) == (span == 0)


@pytest.mark.parametrize(
    ("scores", "options", "best"),
    [
        ([10, 30, 20, 25], settings(patience=2), 2),
        ([10, 30, 20, 40, 35, 40], settings(patience=2), 6),  # a tie is kept, and buys no time
        ([30, 20, 10, 5, 1], ["--epochs", 5], 1),
    ],
)
def test_training_stops_early_and_keeps_the_best_epoch(project, monkeypatch, scores, options, best):
    given, validated = iter(scores), []

    def scripted(self):
        validated.append(self.state.average.top.f_q.bias.detach().clone())
        return {"val_accuracy": next(given)}

    monkeypatch.setattr(Trainer, "_validate", scripted)
    result = ok("train", *SMALL, *options)
    assert ([e["val_accuracy"] for e in result["epochs"]], result["best_epoch"]) == (scores, best)
    kept = load_file("runs/default/best.safetensors")["top.f_q.bias"]
    assert [torch.equal(kept, seen) for seen in validated].index(True) == best - 1
