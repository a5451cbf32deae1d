"""Checkpoints as people save them, and those that must be refused."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.encoders.pretrained import source
from pipeline.encoders.pretrained.checkpoint import load_checkpoint
from pipeline.encoders.pretrained.tokens import TOKENIZER, Splitter
from pipeline.errors import PipelineError
from pipeline.system.tensors import tensors_hash
from pipeline.text.sentences import load_sentence_encoder
from tests.support import checkpoints as tiny


@pytest.fixture
def copy(folders, tmp_path):
    return lambda family: shutil.copytree(folders[family], tmp_path / family)


def load(folder, backbone=None, size=None):
    return load_checkpoint(backbone, str(folder), size)


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def digest(found):
    return found.config, tensors_hash(found.vision), tensors_hash(found.text)


def test_shards_and_a_nested_processor_give_the_same(folders, copy):
    folder = copy("siglip")
    (folder / "model.safetensors").unlink()
    model = transformers.AutoModel.from_pretrained(folders["siglip"])
    model.save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    old = folder / "preprocessor_config.json"
    nested = json.dumps({"image_processor": json.loads(old.read_text())})
    old.rename(folder / "processor_config.json").write_text(nested, "utf-8-sig")
    assert digest(load(folder)) == digest(load(folders["siglip"]))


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
    found = load(folder)
    assert tensors_hash(found.vision) == tensors_hash(load(folders[family]).vision)
    assert not found.text and found.config["text"] is None


def test_a_bare_model_gets_its_familys_preprocessing_and_no_prior(copy, capsys):
    folder = copy("siglip")
    for name in ("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    found, said = load(folder), capsys.readouterr().err
    assert (found.size, found.mean, found.text) == (tiny.SIZE, (0.5, 0.5, 0.5), {})
    assert "usual" in said and "without a prior" in said


def test_the_processors_switches_are_followed(copy):
    folder = copy("clip")
    settings = {"do_normalize": False, "resample": 2, "do_center_crop": False}
    change(folder / "preprocessor_config.json", **settings)
    found = load(folder, "dinov2")  # CLIP has no --backbone of its own
    assert (found.family, found.size, found.resampling) == ("clip", 40, "bilinear")
    assert (found.mean, found.spread) == ((0, 0, 0), (1, 1, 1))


def test_a_list_of_words_stands_in_for_tokenizer_json(copy):
    folder = copy("bert")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(tiny.TOKENS))
    settings = {"tokenizer_class": "BertTokenizer", "mask_token": "[UNK]"}
    change(folder / "tokenizer_config.json", **settings)
    split = Splitter(load_sentence_encoder(str(folder))[1][TOKENIZER])
    assert split(["How many cats?"]) == [tiny.tokenizer().encode("How many cats?").ids]


def test_only_matrices_that_float16_holds_are_halved():
    matrix = torch.linspace(-1, 1, 512 * 512).view(512, 512)
    kept = [source.compact(t, "x").dtype for t in (matrix, matrix * 1e-7, matrix * 1e6, matrix[0])]
    assert kept == [torch.float16, torch.float32, torch.float32, torch.float32]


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
    ("dinov2", written("config.json", "[]"), "no JSON object"),
    ("dinov2", written("model.safetensors", "version https://git-lfs"), "Cannot read"),
    ("dinov2", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Only safet"),
    ("dinov2", configured(model_type="vit"), "type 'vit'"),
    ("siglip", configured(model_type="siglip2"), "fixed resolution"),
    ("dinov2", configured(hidden_act="mish"), "activation 'mish'"),
    ("dinov2", configured(num_hidden_layers=3), "lacks the tensor encoder.layer.2"),
    ("dinov2", configured(hidden_size=64), "32 channels"),
    ("dinov2", configured(patch_size="large"), "Cannot use"),
    ("dinov2", with_weights(lambda w: {k: v / 0 for k, v in w.items()}), "not finite"),
    ("dinov2", written("preprocessor_config.json", '{"image_std": 0.0}'), "image_std"),
    ("siglip", written("tokenizer.json", "{}"), "Cannot use"),
    ("siglip", lambda f: (f / "tokenizer.json").rename(f / "spiece.model"), "Cannot use|convert"),
    (
        "blip-vqa",
        with_weights(lambda w: {k: v for k, v in w.items() if "text_encoder" not in k}),
        "does not answer questions",
    ),
]


@pytest.mark.parametrize(("family", "spoil", "message"), SPOILT)
def test_a_spoilt_checkpoint_is_refused_with_its_cause(copy, family, spoil, message):
    spoil(folder := copy(family))
    with pytest.raises(PipelineError, match=message):
        load(folder)


def test_wrong_requests_are_refused(folders, tmp_path):
    for arguments, message in [
        ((folders["dinov2"], "siglip"), "Use --backbone dinov2"),
        ((folders["siglip"], None, 7), "between 8 and"),
        ((folders["siglip"], None, 10**6), "between 8 and"),
        ((tmp_path / "missing",), "neither a folder nor a name"),
        ((folders["siglip"] / "model.safetensors",), "neither a folder nor a name"),
    ]:
        with pytest.raises(PipelineError, match=message):
            load(*arguments)
    with pytest.raises(PipelineError, match="no sentence encoder"):
        load_sentence_encoder(str(folders["clip"]))


def test_a_checkpoints_own_code_is_never_run(copy):
    folder = copy("bert")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    configured(model_type="own", auto_map={"AutoConfig": "own.Config"})(folder)
    with pytest.raises(PipelineError, match="never run"):
        load_sentence_encoder(str(folder))


@pytest.mark.parametrize("status", [404, 503])
def test_only_the_hubs_own_word_makes_a_file_absent(copy, monkeypatch, status):
    folder = copy("dinov2")
    (folder / "preprocessor_config.json").unlink()

    def fetch(repository, name, mend):
        if (folder / name).exists():
            return folder / name
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise PipelineError("Cannot download") from cause

    monkeypatch.setattr(source, "fetch", fetch)
    if status == 404:
        assert load("nobody/tiny").mean == (0.485, 0.456, 0.406)
    else:
        with pytest.raises(PipelineError, match="Cannot download"):
            load("nobody/tiny")


def test_running_the_networks_never_imports_transformers(folders):
    program = (
        "import sys, torch\n"
        "from pipeline.encoders.pretrained import blip, checkpoint, contrastive, vision\n"
        "from pipeline.text.sentences import SentenceEncoder, load_sentence_encoder\n"
        "SentenceEncoder(*load_sentence_encoder(sys.argv[1]), torch.device('cpu'))(['red'])\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folders["bert"]], check=True)
