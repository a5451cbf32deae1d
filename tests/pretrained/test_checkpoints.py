"""Checkpoints as people save them, and those that must be refused."""

import json
import shutil
import subprocess
import sys

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import pipeline
from pipeline.encoders.checkpoint import compact
from pipeline.encoders.libraries.open_clip import SETTINGS
from pipeline.encoders.libraries.transformers.adapter import Transformers
from pipeline.encoders.pretrained import Pretrained, adapter_of
from pipeline.encoders.spec import describe
from pipeline.errors import PipelineError
from pipeline.text.sentences import load_sentence_encoder
from tests.pretrained.support import EXACT, change, features, original, pictures, read
from tests.support import checkpoints as tiny


@pytest.fixture
def copy(folders, tmp_path):
    return lambda family: shutil.copytree(folders[family], tmp_path / family)


def identity(folder):
    return describe(read(folder)[0])


def test_shards_and_a_nested_processor_give_the_same(folders, copy):
    folder = copy("siglip")
    (folder / "model.safetensors").unlink()
    model = transformers.AutoModel.from_pretrained(folders["siglip"])
    model.save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    old = folder / "preprocessor_config.json"
    nested = json.dumps({"image_processor": json.loads(old.read_text())})
    old.rename(folder / "processor_config.json").write_text(nested, "utf-8-sig")
    assert identity(folder) == identity(folders["siglip"])


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("siglip", "SiglipVisionModel"),
        ("siglip", "SiglipForImageClassification"),
        ("clip", "CLIPVisionModel"),
        ("dinov2", "Dinov2ForImageClassification"),
    ],
)
def test_a_vision_model_alone_or_under_a_head_gives_features_only(folders, copy, family, kind):
    folder = copy(family)
    getattr(transformers, kind).from_pretrained(folders[family]).save_pretrained(folder)
    spec, vision, text = read(folder)
    assert (spec.backbone, text) == (family, {})
    assert_close(
        features(spec, vision, pictures()), features(*read(folders[family])[:2], pictures())
    )


@pytest.mark.parametrize(("family", "mean"), [("siglip", 0.5), ("dinov2", 0.485)])
def test_a_bare_model_gets_its_usual_preprocessing_and_no_prior(copy, capsys, family, mean):
    folder = copy(family)
    for name in ("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink(missing_ok=True)
    (spec, _, text), said = read(folder), capsys.readouterr().err
    assert (spec.size, spec.mean[0], text) == (tiny.SIZE if family == "siglip" else 224, mean, {})
    assert "usual" in said and ("without a prior" in said) == (family == "siglip")


def test_the_processors_switches_are_followed(copy):
    folder = copy("clip")
    change(
        folder / "preprocessor_config.json", do_normalize=False, resample=2, do_center_crop=False
    )
    spec = Pretrained(str(folder)).spec
    assert (spec.size, spec.resampling, spec.mean, spec.spread) == (
        40,
        "bilinear",
        (0, 0, 0),
        (1, 1, 1),
    )


@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet"])
def test_pixels_reach_the_network_as_its_own_processor_gives_them(tmp_path, name):
    """MobileViT's puts blue first, and EfficientNet's divides by the spread twice."""
    tiny.make_vision_model(tmp_path, "ViT", **tiny.VISION)
    processor = getattr(transformers, f"{name}ImageProcessor")(
        size={"height": 32, "width": 32}, do_center_crop=False
    )
    processor.save_pretrained(tmp_path)
    given = processor(list(pictures().numpy()), return_tensors="pt")
    expected = original(tmp_path)(**given)[0].roll(-1, 1)
    assert_close(features(*read(tmp_path)[:2], pictures()), expected, **EXACT)


def test_only_matrices_that_float16_holds_are_halved():
    matrix = torch.linspace(-1, 1, 512 * 512).view(512, 512)
    kept = compact(dict(enumerate((matrix, matrix * 1e-7, matrix * 1e6, matrix[0])))).values()
    assert [t.dtype for t in kept] == [torch.float16, torch.float32, torch.float32, torch.float32]


def with_weights(edit):
    def spoil(folder):
        path = folder / "model.safetensors"
        save_file(edit({k: v.clone() for k, v in load_file(path).items()}), path)

    return spoil


def configured(**settings):
    return lambda folder: change(folder / "config.json", **settings)


def written(name, content):
    return lambda folder: (folder / name).write_text(content)


SPOILT = [
    ("dinov2", lambda f: (f / "config.json").unlink(), "no config.json"),
    ("dinov2", written("config.json", "{"), "not JSON"),
    ("dinov2", written("config.json", "[]"), "wrong kind of JSON"),
    ("dinov2", written("model.safetensors", "version https://git-lfs"), "Cannot read"),
    ("dinov2", lambda f: (f / "model.safetensors").unlink(), "Found no model.safetensors"),
    ("dinov2", configured(num_hidden_layers=3), "lacks the tensor encoder.layer.2"),
    ("dinov2", configured(hidden_size=64), "settings call for"),
    ("dinov2", configured(patch_size="large"), "Cannot use"),
    ("dinov2", configured(num_channels=12), "12 bands"),
    ("dinov2", configured(model_type="detr", backbone="resnet26"), "built around another"),
    ("dinov2", with_weights(lambda w: {k: v / 0 for k, v in w.items()}), "not finite"),
    ("dinov2", written("preprocessor_config.json", '{"image_std": 0.0}'), "Cannot use"),
    ("dinov2", written("preprocessor_config.json", '{"image_mean": NaN}'), "cannot be prepared"),
    ("dinov2", configured(quantization_config={"load_in_8bit": True}), "is quantized"),
    ("dinov2", configured(model_type="videomae"), "for video"),
    ("dinov2", configured(model_type="vivit"), "for video"),
    ("bert", lambda f: None, "gives no map of a picture"),
    ("siglip", written("tokenizer.json", "{}"), "Cannot use"),
    ("siglip", lambda f: (f / "tokenizer.json").rename(f / "spiece.model"), "Cannot use|convert"),
    ("siglip", with_weights(lambda w: {k: v for k, v in w.items() if "final_" not in k}), "lacks"),
    (
        "blip-vqa",
        with_weights(lambda w: {k: v for k, v in w.items() if "text_enc" not in k}),
        "lacks",
    ),
]


@pytest.mark.parametrize(("family", "spoil", "message"), SPOILT)
def test_a_spoilt_checkpoint_is_refused_with_its_cause(copy, family, spoil, message):
    spoil(folder := copy(family))
    with pytest.raises(PipelineError, match=message):
        read(folder)


@pytest.mark.parametrize("make", [tiny.make_timm, tiny.make_open_clip])
def test_no_library_leaves_a_missing_tensor_random(tmp_path, make):
    (file,) = make(tmp_path).glob("*.safetensors")
    save_file({k: v.clone() for k, v in load_file(file).items() if "1.mlp" not in k}, file)
    with pytest.raises(PipelineError, match=r"1\.mlp"):
        read(tmp_path)


def test_wrong_requests_are_refused(folders, tmp_path):
    for arguments, message in [
        ((folders["siglip"], 7), "leave --size out"),
        ((folders["siglip"], 2048), "leave --size out"),
        ((tmp_path / "missing",), "neither a folder nor a name"),
        ((folders["siglip"] / "config.json",), "neither a folder nor a name"),
    ]:
        with pytest.raises(PipelineError, match=message):
            read(*arguments)


def test_a_pickle_is_refused_and_the_advice_converts_it(copy, folders):
    folder = copy("dinov2")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(PipelineError, match="never loaded") as refusal:
        read(folder)
    command = str(refusal.value).splitlines()[-1].replace("python", sys.executable, 1)
    subprocess.run(command, shell=True, check=True)
    assert identity(folder) == identity(folders["dinov2"])


@pytest.mark.parametrize(
    ("file", "role", "usual"),
    [
        ("config.json", "AutoModel", "Dinov2Model"),
        ("preprocessor_config.json", "AutoImageProcessor", "BitImageProcessor"),
    ],
)
def test_own_code_is_neither_run_nor_replaced_by_other_code(copy, folders, file, role, usual):
    folder = copy("dinov2")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    change(folder / file, auto_map={role: f"own.{usual}"})  # transformers has since taken it in
    assert identity(folder) == identity(folders["dinov2"])
    change(folder / file, auto_map={role: "own.Own"})
    with pytest.raises(PipelineError, match="never run"):
        Pretrained(str(folder))
    change(folder / file, auto_map=None)
    change(folder / "config.json", model_type="own")
    with pytest.raises(PipelineError, match="never run"):
        Pretrained(str(folder))


def test_settings_cannot_name_a_file_outside_the_checkpoint(copy):
    folder = copy("bert")
    for path in ("../dinov2", str(copy("dinov2"))):
        (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": path}]))
        with pytest.raises(PipelineError, match="outside"):
            load_sentence_encoder(str(folder))


def test_open_clips_settings_must_account_for_every_tensor(tmp_path):
    file = tiny.make_open_clip(tmp_path, tiny.OWN_VIT | {"ls_init_value": 0.1}) / SETTINGS
    model = json.loads(file.read_text())["model_cfg"]
    change(file, model_cfg=model | {"vision_cfg": tiny.OWN_VIT})
    with pytest.raises(PipelineError, match=r"no place for the tensor .*ls_1"):
        read(tmp_path)


def test_a_resnet_gets_its_checkpoints_size_and_filter(tmp_path):
    folder, images = tiny.make_timm(tmp_path / "resnet", "resnet18", 64), tmp_path / "images"
    published = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    change(folder / "config.json", pretrained_cfg=published | {"interpolation": "bicubic"})
    images.mkdir()
    (picture := Image.fromarray(pictures(100)[0].numpy())).save(images / "a.png")
    options = {"weights": str(folder), "precision": "fp32", "storage": "float16", "stage": 4}
    pipeline.extract(images, features=tmp_path / "store", **options)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)
    prepare = timm.data.create_transform(
        **timm.data.resolve_data_config({"crop_pct": 1.0}, model=model)
    )
    expected = model.forward_features(prepare(picture)[None]).flatten(2).mT
    found = pipeline.FeatureStore.open(tmp_path / "store").read(["a.png"])
    assert_close(torch.as_tensor(found), expected, rtol=1e-3, atol=1e-3)  # float16's rounding


def test_a_network_that_overflows_float16_goes_on_in_another_format(copy, monkeypatch):
    with_weights(lambda w: {k: v * 1e6 if "mlp.fc2" in k else v for k, v in w.items()})(
        folder := copy("dinov2")
    )
    spec, vision, _ = read(folder)
    expected = features(spec, vision, pictures())
    monkeypatch.setattr("pipeline.encoders.encoder.native_precision", lambda s, _: s.precision)
    assert (features(spec, vision, pictures(), "fp16") - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "edit",
    [{"arguments": {"checkpoint_path": "own.pth"}}, {"architecture": "local-dir:test_vit"}],
)
def test_settings_in_a_pack_cannot_make_timm_read_a_file(tmp_path, edit):
    spec, vision, _ = read(tiny.make_timm(tmp_path))
    edit = {k: spec.config[k] | v if k == "arguments" else v for k, v in edit.items()}
    with pytest.raises(PipelineError, match="never"):
        adapter_of(spec.__replace__(config=spec.config | edit), vision).image_tower()


@pytest.mark.parametrize(
    ("name", "make", "package"),
    [("timm", tiny.make_timm, "timm"), ("open_clip", tiny.make_open_clip, "open_clip_torch")],
)
def test_a_missing_library_names_its_package(tmp_path, monkeypatch, name, make, package):
    make(tmp_path)
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(PipelineError, match=f"`pip install {package}`"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["perception_lm", "fast_vlm"])
def test_settings_cannot_reach_timm_through_a_tower_that_is_timms_by_default(tmp_path, kind):
    arguments = {"checkpoint_path": str(tmp_path / "own.pth")}
    tower = {"architecture": "test_vit", "model_args": arguments}
    adapter = Transformers({"model": {"model_type": kind, "vision_config": tower}}, 32)
    with pytest.raises(ValueError, match="built around another"):
        adapter.image_tower()


def test_a_processors_settings_cannot_make_it_read_a_file(copy, tmp_path):
    (tmp_path / "private.json").write_text("not JSON, so reading it would fail")
    named = {"repo_path": str(tmp_path), "class_info_file": "private.json"}
    file = copy("dinov2") / "preprocessor_config.json"
    change(file, image_processor_type="OneFormerImageProcessor", **named)
    assert Pretrained(str(file.parent)).spec.mean == tiny.MEAN


def test_open_clips_settings_may_spell_out_that_there_is_no_text_model(tmp_path):
    text = tiny.OWN_TEXT | {"hf_model_name": None}
    assert read(tiny.make_open_clip(tmp_path, text=text))[0].text
