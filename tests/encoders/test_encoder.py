import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import structs
from PIL import Image
from safetensors.torch import save_file

from pipeline import FeatureStore
from pipeline.encoders import encoder
from pipeline.encoders.accelerate import convolution
from pipeline.encoders.encoder import Encoder, auto_precision, native_precision
from pipeline.encoders.resnet import int8
from pipeline.encoders.resnet.weights import load_weights
from pipeline.encoders.spec import mismatch
from pipeline.pictures.images import pixels_of
from pipeline.store.coding import encode
from tests.support import reference
from tests.support.project import TINY, ok, picture, refused, relative_error, write_pictures

CPU = torch.device("cpu")
EXTRACT = ("extract", "--images", "images", *TINY, "--device", "cpu")
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}


@pytest.fixture
def store():
    write_pictures("images", 5)
    ok(*EXTRACT, "--precision", "fp32")
    return FeatureStore("features.zarr")


def test_rounding_and_sources_need_not_match_but_all_else_must(store):
    spec = store.identity
    assert not mismatch(spec, structs.replace(spec, precision="fp16", weights_source="elsewhere"))
    for change in ({"precision": "int8"}, {"mean": (0, 0, 0)}, {"config": {"a": 1}}, {"extra": 1}):
        assert f"{next(iter(change))}: has" in mismatch(spec, structs.replace(spec, **change))


def test_older_pixel_rules_match_unless_a_picture_would_differ(store):
    new, old = store.identity, structs.replace(store.identity, pixel_rules=1)
    assert not mismatch(old, new)
    assert not mismatch(new, old)
    for change in ({"managed": True}, {"range": (0, 1)}):
        assert "--like RUN" in mismatch(old, structs.replace(new, **change))


def test_a_store_begun_on_a_gpu_is_continued_in_what_is_native(store, monkeypatch):
    monkeypatch.setattr(encoder, "has_bf16", lambda device: False)

    def native(*names):
        return [native_precision(structs.replace(store.identity, precision=n), CPU) for n in names]

    assert native("fp16", "bf16") == ["fp32", "fp32"]
    begun = Encoder(structs.replace(store.identity, precision="fp16"), store.weights(), CPU)
    assert begun(pixels_of(picture(0), begun.spec)[None]).dtype == torch.float32
    monkeypatch.setattr(encoder, "has_bf16", lambda device: True)
    assert native("fp16", "fp32") == ["bf16", "fp32"]


def test_int8_is_the_default_only_where_it_is_faster_and_as_accurate(store, monkeypatch):
    siglip = structs.replace(store.identity, family="transformers", backbone="siglip", channels=768)
    others = (structs.replace(siglip, channels=1152), structs.replace(siglip, backbone="vit"))
    quick, gpu = structs.replace(siglip, precision="int8"), torch.device("cuda")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert auto_precision(CPU, siglip) == "int8"
    assert all(auto_precision(CPU, spec) != "int8" for spec in (store.identity, *others))
    assert not mismatch(quick, siglip) and not mismatch(siglip, quick)
    monkeypatch.setattr(encoder, "has_bf16", lambda device: False)
    assert (auto_precision(gpu, siglip), native_precision(quick, gpu)) == ("fp16", "fp16")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")  # a Mac
    assert (auto_precision(CPU, siglip), native_precision(quick, CPU)) == ("fp32", "fp32")


def test_a_processor_that_is_held_to_avx2_never_emulates_bfloat16():
    code = "import torch, pipeline.system.devices as d; exit(d.has_bf16(torch.device('cpu')))"
    held = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.run([sys.executable, "-c", code], env=held, check=False).returncode == 0


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_private_operators_that_fail_are_not_used(store, monkeypatch, request, fault):
    def operator(x, *_):
        if fault == "missing":
            raise AttributeError
        return torch.ones_like(x)

    ok(*EXTRACT, "--precision", "int8", "--features", "int8.zarr")
    for probe in (convolution._fusable, int8._kernels_hold):
        probe.cache_clear()
        request.addfinalizer(probe.cache_clear)
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", operator, raising=False)
    monkeypatch.setattr(torch.ops.onednn, "qconv_pointwise", operator, raising=False)
    for made in (store, FeatureStore("int8.zarr")):
        public = Encoder(made.identity, made.weights(), CPU)
        features = public(pixels_of(picture(0), public.spec)[None])
        assert relative_error(features, made.read(["0.png"])) < 0.02


@pytest.mark.parametrize("backbone", ["resnet18", "resnext50_32x4d"])
def test_int8_is_calibrated_once_and_reproduced(backbone):
    write_pictures("images", 5)
    extract = (*EXTRACT, "--backbone", backbone)
    ok(*extract, "--precision", "fp32", "--features", "exact.zarr")
    ok(*extract, "--precision", "int8")
    first, exact = FeatureStore("features.zarr"), FeatureStore("exact.zarr")
    assert 0.005 < relative_error(first.read(first.images), exact.read(first.images)) < 0.15
    Path("more").mkdir()
    picture(3).save("more/same-pixels.bmp")
    picture(9, (255, 0, 0)).save("more/brighter.png")
    ok("extract", "--images", "more", *extract[3:])
    later = FeatureStore("features.zarr")
    assert later.identity == first.identity
    assert torch.equal(later.read(["same-pixels.bmp"]), first.read(["3.png"]))
    as_ask_does = Encoder(later.identity, later.weights(), CPU)
    features = as_ask_does(pixels_of(picture(3), later.identity)[None])
    assert torch.equal(encode(features, "uint8").decode(), first.read(["3.png"]))


@pytest.fixture
def checkpoint():
    write_pictures("images", 2)
    Path("net").mkdir()
    save_file(load_weights("resnet18", "random"), "net/model.safetensors")

    def configured(config, name="config.json"):
        Path("net", name).write_text(json.dumps(config))
        return (*EXTRACT, "--weights", "net")

    return configured


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_checkpoints_own_statistics_are_followed(checkpoint, precision):
    checkpoint({"architecture": "resnet18", "pretrained_cfg": HALVES})
    ok("extract", "--images", "images", "--weights", "net", *TINY[4:], "--precision", precision)
    made = FeatureStore("features.zarr")
    x = torch.tensor(pixels_of(picture(0), made.identity)[None]) / 127.5 - 1
    as_imagenet = x * torch.tensor(reference.IMAGENET_STD) + torch.tensor(reference.IMAGENET_MEAN)
    expected = reference.resnet("resnet18", made.weights(), 2, as_imagenet * 255)
    assert relative_error(made.read(["0.png"]), expected) < (0.01 if precision == "fp32" else 0.2)


def test_a_checkpoint_of_another_network_is_refused(checkpoint):
    assert "is resnetaa18" in refused(*checkpoint({"architecture": "resnetaa18"}))
    other = {"architecture": "resnet18", "model_args": {"act_layer": "silu", "num_classes": 2}}
    assert "its own act_layer," in refused(*checkpoint(other))
    assert "mean or spread" in refused(*checkpoint({"pretrained_cfg": {"std": [1, 0, 1]}}))
    dilated = checkpoint({"model_type": "detr", "backbone": "resnet18", "dilation": True})
    assert "--stage 3" in refused(*dilated, "--stage", 4)
    checkpoint({"image_mean": [0.4] * 3}, "preprocessor_config.json")
    ok(*dilated, "--stage", 3)
    assert FeatureStore("features.zarr").identity.mean == (0.4, 0.4, 0.4)


def test_real_photos_are_close_to_torchvision_and_small(shared):
    Path("images").mkdir()
    for file in sorted((shared / "vqa2" / "coco" / "val2014").iterdir())[:6]:
        Image.open(file).convert("RGB").save(f"images/{file.stem}.bmp")  # with no colour profile
    ok("extract", "--images", "images", "--precision", "fp32")
    made = FeatureStore("features.zarr")
    photos = [Image.open(f"images/{n}").resize((224, 224), Image.BILINEAR) for n in made.images]
    weights = load_weights("resnet50", "timm/resnet50.tv_in1k")
    expected = reference.resnet("resnet50", weights, 3, torch.from_numpy(np.stack(photos)))
    assert max(map(relative_error, made.read(made.images), expected)) < 0.005
    stored = sum(file.stat().st_size for file in Path(made.path).glob("*/c.*"))
    assert len(made) * 196 * 1024 * 2 / stored > 3.5
