import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from pipeline.encoders.pretrained.blip import Blip
from pipeline.models.catalogue import build_model
from pipeline.models.interface import Shape
from pipeline.runs.evaluation import evaluate_run
from pipeline.runs.folder import Run
from pipeline.settings import ModelSettings
from pipeline.training import fixed_files
from tests.models.test_models import IMAGE_OF, QUESTIONS, batch_of
from tests.support.project import SMALL, ok, settings


def extracted(tiny, family):
    shutil.rmtree("features.zarr")
    # In bfloat16, the size of a batch changes the features enough to turn a tie.
    ok("extract", "--images", "images", "--weights", tiny[family], "--precision", "fp32")
    return ("train", *settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32))


@pytest.mark.parametrize(
    ("family", "model"),
    [("siglip", "light"), ("siglip", "relation"), ("blip", "light"), ("dinov2", "light")],
)
def test_a_run_answers_alone_as_eval_does(project, tiny, family, model):
    train = extracted(tiny, family)
    train = train if model == "light" else ("train", *SMALL)  # whose settings choose the model
    history = ok(*train, "--epochs", 2, "--set", "precision=fp32")["epochs"]
    manifest = Run(Path("runs/default")).manifest
    assert (manifest.model.model, manifest.model.prior) == (model, family != "dinov2")
    done = evaluate_run(Run(Path("runs/default")), "val", None, None, torch.device("cpu"))
    assert done.overall == max(epoch["val_accuracy"] for epoch in history)
    shutil.rmtree("features.zarr")
    run, table = pipeline.load_run("runs/default"), done.split.table.to_pydict()
    rows = run.predict([f"images/{name}" for name in table["image"]], table["question"])
    assert [row["prediction"] for row in rows] == done.answers
    assert [row["confidence"] for row in rows] == pytest.approx(done.confidence, abs=0.01)
    (explained,) = run.explain("images/0.png", "What color is it?", choices=["red", "teal", "dog"])
    chances = [answer.probability for answer in explained.answers]
    assert (len(set(chances)), min(chances) > 0) == (3, True)
    assert explained.attention.shape == manifest.identity.grid


def test_blips_prior_is_its_own_log_probability_and_is_computed_once(project, tiny, monkeypatch):
    train, read, asked = extracted(tiny, "blip"), Blip.read, []
    monkeypatch.setattr(Blip, "read", lambda s, f, texts: asked.extend(texts) or read(s, f, texts))
    ok(*train, "--epochs", 2)
    ok(*train, "--epochs", 1, "--run", "again", "--seed", 1)
    done = evaluate_run(Run(Path("again")), "val", None, None, torch.device("cpu"))
    assert len(asked) == 45 + 18
    store = done.stores[0]
    blip = Blip(store.identity.config, store.text_weights(), torch.device("cpu"))
    features = store.read_coded(store.keys(["3.png"]))[0].decode()[0]
    rows, biases = blip.first_tokens(done.model.vocabulary.answers)
    expected = read(blip, features, ["What color is it?"]).answer[0] @ rows.T + biases
    ours = done.voices[0].examples.batch(np.array([0])).priors[0, 0]
    torch.testing.assert_close(ours, expected - expected.mean(), atol=0.02, rtol=0.01)
    ok(*train, "--epochs", 1, "--run", "plain", "--set", "prior=false")
    assert not Path("plain/text.safetensors").exists()


def test_blip_on_the_pictures_that_it_learnt_from_is_called_out(project, tiny):
    train = extracted(tiny, "blip")
    ok(*train, "--epochs", 1)
    assert ok("eval")["warnings"] == []
    Path("images/3.png").rename("images/COCO_val2014_000000000003.png")
    ok("extract", "--images", "images", "--weights", tiny["blip"])
    Path("val.csv").write_text(Path("val.csv").read_text().replace("3.png", "3"))
    assert "proves nothing" in ok("eval")["warnings"][0]


def test_large_encoders_take_the_disk_once(project, tiny, monkeypatch):
    monkeypatch.setattr(fixed_files, "LARGE_BYTES", 0)
    train = extracted(tiny, "siglip")
    for run in ("runs/a", "runs/b"):
        ok(*train, "--epochs", 1, "--run", run)
    assert Path("runs/b/sentences.safetensors").samefile("runs/a/sentences.safetensors")
    for name in ("backbone.safetensors", "text.safetensors"):
        assert Path("runs/b", name).samefile(Path("features.zarr", name))


@pytest.mark.parametrize("model", ["light", "relation"])
def test_a_model_learns_which_prior_to_trust(model):
    torch.manual_seed(0)
    shape = Shape(10, 8, 7, 16, (3, 3), sentence_units=8, priors=(0.5, 0.5))
    network = build_model(ModelSettings(model=model, scales=(3,), classifier_width=8), shape)
    batch = batch_of(QUESTIONS, IMAGE_OF, torch.randn(3, 9, 16).half())
    batch, optimiser = (
        batch._replace(sentences=torch.randn(5, 8)),
        torch.optim.SGD(network.trust.parameters(), 0.1),
    )

    def given():
        answers, priors = torch.randint(7, (5,)), torch.randn(5, 2, 7) * 3
        priors[:, 0] = torch.eye(7)[answers] * 2  # the other is noise
        return network(batch._replace(priors=priors)).logits, answers

    def accuracy():
        return np.mean([(x.argmax(1) == y).float().mean() for x, y in (given() for _ in range(20))])

    assert accuracy() < 0.6
    for _ in range(100):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(*given()).backward()
        optimiser.step()
    assert accuracy() > 0.9
