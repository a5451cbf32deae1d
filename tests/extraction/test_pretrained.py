import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import FeatureStore
from pipeline.extraction import plan
from tests.support.checkpoints import MAKERS
from tests.support.project import invoke, ok, refused, relative_error, write_pictures

EXTRACT = ("extract", "--images", "images", "--device", "cpu")


@pytest.mark.parametrize("family", MAKERS)
def test_the_rows_are_transformers_own(family):
    import transformers

    MAKERS[family](Path("net"))
    write_pictures("images", 3)
    assert ok(*EXTRACT, "--weights", "net", "--precision", "fp32")["extracted"] == 3
    store = FeatureStore("features.zarr")
    spec = store.identity
    assert (spec.backbone, spec.grid, spec.locations) == (family, (4, 4), 16 + spec.extra)
    assert bool(store.text_weights()) == (family != "dinov2")
    kind = transformers.BlipForQuestionAnswering if "blip" in family else transformers.AutoModel
    model = kind.from_pretrained("net")
    resampling = Image.Resampling[spec.resampling.upper()]
    pixels = np.asarray(Image.open("images/1.png").resize((32, 32), resampling))
    x = torch.tensor((pixels / 255 - spec.mean) / spec.spread).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        expected = getattr(model, "vision_model", model)(x).last_hidden_state.roll(-spec.extra, 1)
    assert relative_error(store.read_coded(store.keys(["1.png"]))[0].decode(), expected) < 0.01
    assert ok("verify")["ok"]


@pytest.fixture
def siglip():
    MAKERS["siglip"](Path("net"))
    write_pictures("images", 3)
    ok(*EXTRACT, "--backbone", "siglip", "--weights", "net")
    write_pictures("images", 1, first=3)


@pytest.mark.parametrize("options", [("--weights", "net"), ("--backbone", "siglip")])
@pytest.mark.parametrize("gone", [False, True])
def test_adding_needs_only_the_store(siglip, monkeypatch, options, gone):
    if gone:
        shutil.rmtree("net")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delattr(plan, "load_checkpoint")
    assert ok(*EXTRACT, *options)["extracted"] == 1


def test_what_does_not_fit_is_refused(siglip):
    assert "--stage would be ignored" in refused(*EXTRACT, "--weights", "net", "--stage", 3)
    assert "--backbone siglip" in refused(*EXTRACT, "--weights", "net", "--backbone", "resnet18")
    assert "--backbone siglip" in refused(*EXTRACT, "--weights", "net", "--backbone", "dinov2")
    assert "--weights" in refused(*EXTRACT, "--backbone", "clip")
    assert "size: has 32" in refused(*EXTRACT, "--weights", "net", "--size", 48)
    MAKERS["siglip"](Path("net"), seed=1)
    assert "weights: has" in refused(*EXTRACT, "--weights", "net")


@pytest.mark.parametrize("file", ["backbone.safetensors", "text.safetensors"])
def test_lost_weights_are_mended(siglip, file):
    Path("features.zarr", file).unlink()
    assert invoke("verify").exit_code == 1
    ok(*EXTRACT, "--backbone", "siglip")
    assert ok("verify")["ok"]


def test_int8_is_near_and_is_kept(siglip):
    ok(*EXTRACT, "--weights", "net", "--features", "int8.zarr", "--precision", "int8")
    exact, quick = (FeatureStore(path).read(["0.png"]) for path in ("features.zarr", "int8.zarr"))
    assert 0 < relative_error(quick, exact) < 0.1
    assert "precision: has" in refused(*EXTRACT, "--weights", "net", "--precision", "int8")


def test_a_run_answers_and_extracts_with_no_checkpoint(siglip):
    for split in ("train.csv", "val.csv"):
        Path(split).write_text("image,question,answer\n0.png,which,red\n1.png,which,blue\n")
    shutil.rmtree("net")
    ok("train", "--epochs", 1, "--set", "word_vectors=none", "--set", "model=updown")
    assert ok("ask", "images/3.png", "which")["answers"][0]["answer"] in ("red", "blue")
    ok(*EXTRACT, "--like", "runs/default", "--features", "new.zarr")
    assert ok("verify", "--features", "new.zarr")["images"] == 4
    assert ok("eval", "--features", "new.zarr")["overall"] == ok("eval")["overall"]
