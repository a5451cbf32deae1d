import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import FeatureStore
from pipeline.extraction import plan
from tests.support.checkpoints import MAKERS, make_biomedclip, make_timm
from tests.support.project import (
    TINY,
    invoke,
    ok,
    refused,
    relative_error,
    settings,
    write_pictures,
    write_project,
)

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


@pytest.mark.parametrize("options", [("--weights", "net"), ("--backbone", "siglip"), ()])
@pytest.mark.parametrize("gone", [False, True])
def test_adding_needs_only_the_store(siglip, monkeypatch, options, gone):
    if gone:
        shutil.rmtree("net")
    monkeypatch.delattr(plan, "Pretrained")
    assert ok(*EXTRACT, *options)["extracted"] == 1


def test_what_does_not_fit_is_refused(siglip):
    assert "--stage would be ignored" in refused(*EXTRACT, "--weights", "net", "--stage", 3)
    assert "without --backbone" in refused(*EXTRACT, "--weights", "net", "--backbone", "resnet18")
    assert "--weights alone" in refused(*EXTRACT, "--weights", "net", "--backbone", "dinov2")
    assert "--weights" in refused(*EXTRACT, "--backbone", "clip")
    assert "size: has 32" in refused(*EXTRACT, "--weights", "net", "--size", 48)
    MAKERS["siglip"](Path("net"), seed=1)
    assert "weights: has" in refused(*EXTRACT, "--weights", "net")


@pytest.mark.parametrize("file", ["backbone.safetensors", "text.safetensors"])
def test_lost_weights_are_mended(siglip, file):
    Path("features.zarr", file).unlink()
    assert invoke("verify").exit_code == 1
    ok(*EXTRACT)
    assert ok("verify")["ok"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_resnets_store_is_added_to_and_mended_with_no_option(precision):
    write_pictures("images", 2)
    ok(*EXTRACT, *TINY, "--precision", precision)
    made = FeatureStore("features.zarr").identity
    write_pictures("images", 1, first=2)
    assert ok(*EXTRACT)["extracted"] == 1
    Path("features.zarr/backbone.safetensors").unlink()
    ok(*EXTRACT)
    assert ok("verify")["ok"] and FeatureStore("features.zarr").identity == made
    assert "storage: has" in refused(*EXTRACT, "--storage", "float16")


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


@pytest.mark.parametrize("make", [make_biomedclip, lambda f: make_timm(f, "test_resnet")])
def test_fit_takes_any_library_and_its_pack_answers_alone(tiny, make):
    write_project(Path(), 12)
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=8, epochs=1)
    ok("fit", "--images", "images", "--weights", make(Path("net").absolute()), *small)
    (store,) = map(FeatureStore, Path("runs").glob("*.zarr"))
    assert bool(store.text_weights()) == (make is make_biomedclip)
    asked = ("ask", "images/3.png", "What color is it?", "--choices", "red,teal")
    expected = ok(*asked)["answers"]
    ok("pack", "--output", "model.vqa", "--new-choices")
    for folder in ("runs", *Path().glob("net*")):
        shutil.rmtree(folder)
    assert ok(*asked, "--run", "model.vqa")["answers"] == [pytest.approx(a) for a in expected]
