"""Our transformer against transformers' own, on tiny random checkpoints."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline.encoders.pretrained import linear
from pipeline.encoders.pretrained.blip import Blip
from pipeline.encoders.pretrained.checkpoint import load_checkpoint
from pipeline.encoders.pretrained.contrastive import HEAD, Contrastive
from pipeline.encoders.pretrained.vision import VisionTower
from pipeline.text.sentences import SentenceEncoder, load_sentence_encoder
from tests.support import checkpoints as tiny

CPU = torch.device("cpu")
EXACT = {"atol": 1e-4, "rtol": 1e-4}  # float32, summed in another order
QUESTIONS = ["What color is the circle?", "how many", "Is there a red square left of it?", ""]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pictures(size=tiny.SIZE, count=3):
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=seeded)


def normalized(pixels):
    x = (pixels / 255 - torch.tensor(tiny.MEAN)) / torch.tensor(tiny.SPREAD)
    return x.permute(0, 3, 1, 2)


def original(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder).eval()


def their_features(folder, pixels, extra):
    model = original(folder)
    if hasattr(model, "vision_model"):
        states = model.vision_model(normalized(pixels), interpolate_pos_encoding=True)[0]
    else:
        states = model(normalized(pixels))[0]
    return torch.cat([states[:, extra:], states[:, 1:extra], states[:, : min(extra, 1)]], 1)


def features(checkpoint, pixels, precision="fp32"):
    config = json.loads(json.dumps(checkpoint.config))
    return VisionTower(config, checkpoint.vision, CPU, precision)(pixels).float()


@pytest.mark.parametrize("size", [None, 52])
@pytest.mark.parametrize("family", tiny.MAKERS)
def test_features_are_transformers_own(folders, family, size):
    found = load_checkpoint(None, str(folders[family]), size)
    side = (size or tiny.SIZE) // tiny.PATCH
    assert (found.family, found.grid, found.channels) == (family, (side, side), tiny.CHANNELS)
    assert (found.mean, found.spread, found.resampling) == (tiny.MEAN, tiny.SPREAD, "bicubic")
    assert found.extra == (family != "siglip") and bool(found.text) == (family != "dinov2")
    pixels = pictures(found.size)
    expected = their_features(folders[family], pixels, found.extra)
    assert_close(features(found, pixels), expected, **EXACT)


@pytest.mark.parametrize(
    "variant", [{"num_register_tokens": 3}, {"use_swiglu_ffn": True, "qkv_bias": False}]
)
def test_kinds_of_dinov2(tmp_path, variant):
    found = load_checkpoint("dinov2", str(tiny.make_dinov2(tmp_path, **variant)), None)
    assert found.extra == 1 + variant.get("num_register_tokens", 0)
    expected = their_features(tmp_path, pictures(), found.extra)
    assert_close(features(found, pictures()), expected, **EXACT)


@pytest.mark.parametrize("family", tiny.MAKERS)
@pytest.mark.parametrize(("precision", "most"), [("fp16", 0.003), ("bf16", 0.02), ("int8", 0.05)])
def test_lower_precisions_stay_close_whatever_the_batch(folders, family, precision, most):
    found = load_checkpoint(None, str(folders[family]), None)
    exact, rough = features(found, pictures()), features(found, pictures(), precision)
    assert 0 < (rough - exact).norm() / exact.norm() < most
    alone = features(found, pictures()[1:2], precision)
    assert (alone - rough[1:2]).norm() / alone.norm() < most / 3


def test_public_operators_stand_in_for_private_ones(folders, monkeypatch):
    found = load_checkpoint(None, str(folders["siglip"]), None)
    expected = features(found, pictures())
    monkeypatch.setattr(linear, "can_pack", lambda dtype: False)
    assert_close(features(found, pictures()), expected, **EXACT)


def test_threads_share_a_tower(folders):
    found = load_checkpoint(None, str(folders["siglip"]), None)
    tower, batches = (
        VisionTower(found.config, found.vision, CPU, "fp32"),
        pictures(count=16).split(2),
    )
    with ThreadPoolExecutor(4) as pool:
        together = torch.cat(list(pool.map(tower, batches)))
    assert_close(together, torch.cat([tower(batch) for batch in batches]), **EXACT)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_pictures_and_texts_get_the_models_own_vectors(folders, family):
    found, model = load_checkpoint(None, str(folders[family]), None), original(folders[family])
    ours = Contrastive(found.config, found.text, CPU, torch.float32)
    expected = model.get_image_features(normalized(pictures())).pooler_output
    assert_close(ours.pooled(features(found, pictures())), expected, **EXACT)
    texts = [*QUESTIONS, "very long " * 50] * 3
    split = tiny.tokenizer("$A [SEP]") if family == "siglip" else tiny.tokenizer()
    split.enable_truncation(32)
    split.enable_padding(length=32)
    ids = torch.tensor([split.encode(text).ids for text in texts])
    assert_close(ours.texts(texts), model.get_text_features(ids).pooler_output, **EXACT)
    assert ours.texts([]).shape == (0, ours.units)


def test_a_location_goes_through_the_head_as_if_alone(folders):
    found = load_checkpoint(None, str(folders["siglip"]), 14 * tiny.PATCH)
    head = {name: value for name, value in found.text.items() if name.startswith(HEAD)}
    stored = features(found, pictures(found.size))
    local = Contrastive(found.config, head, CPU, torch.float32).local(stored)
    place = stored.unflatten(1, (14, 14))[:, 2:4, 6:8].mean((1, 2))  # row 1 and column 3 of 7
    expected = original(folders["siglip"]).vision_model.head(place[:, None])
    assert_close(local[:, 1 * 7 + 3], expected, **EXACT)


def their_answer(model, picture, question, answer):
    """The question's first state, and the log-probability of each of the answer's tokens."""
    split, start = tiny.tokenizer(), model.config.text_config.bos_token_id
    asked = torch.tensor([[start + 1, *split.encode(question).ids[1:]]])
    states = model.text_encoder(asked, encoder_hidden_states=picture[None])[0]
    said = torch.tensor([start, *split.encode(answer).ids[1:]])
    logits = model.text_decoder(said[None], encoder_hidden_states=states).logits[0, :-1]
    return states[0, 0], logits.log_softmax(1).gather(1, said[1:, None])[:, 0]


# One short question takes the path without keys and values; many take several passes.
@pytest.mark.parametrize("questions", [QUESTIONS[1:2], QUESTIONS * 12])
def test_blip_gives_transformers_likelihoods(folders, questions):
    folder = folders["blip-vqa"]
    found, model = load_checkpoint("blip-vqa", str(folder), None), original(folder)
    ours, picture = (
        Blip(found.config, found.text, CPU, torch.float32),
        features(found, pictures())[0],
    )
    answers = ["red", "blue square", "unheard of", ""]
    reading, (rows, biases) = ours.read(picture, questions), ours.first_tokens(answers)
    first = reading.answer @ rows.T + biases - reading.normalizer[:, None]
    for n in {0, len(questions) // 2, len(questions) - 1}:
        states, chances = zip(*(their_answer(model, picture, questions[n], a) for a in answers))  # noqa: B905
        assert_close(reading.question[n], states[0], **EXACT)
        assert_close(first[n], torch.stack([each[0] for each in chances]), **EXACT)
    assert ours.read(picture, []).answer.shape == (0, ours.units)


@pytest.mark.parametrize("kind", ["Bert", "MPNet"])
def test_sentences_are_the_mean_of_transformers_states(tmp_path, kind):
    config, weights = load_sentence_encoder(str(tiny.make_sentence_encoder(tmp_path, kind=kind)))
    ours = SentenceEncoder(json.loads(json.dumps(config)), weights, CPU, torch.float32)
    model, split = original(tmp_path), tiny.tokenizer()
    means, (states, mask) = ours(QUESTIONS * 20), ours.tokens(QUESTIONS)
    for n, question in enumerate(QUESTIONS):
        expected = model(torch.tensor([split.encode(question).ids]))[0][0]
        assert_close(states[n][mask[n]], expected, **EXACT)
        assert_close(means[n - len(QUESTIONS)], expected.mean(0), **EXACT)
    assert not states[~mask].any()
    assert ours(["very long " * 500]).isfinite().all() and ours([]).shape == (0, ours.units)


@pytest.fixture(scope="module")
def sentences(folders):
    return SentenceEncoder(*load_sentence_encoder(str(folders["bert"])), CPU, torch.float32)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(st.characters(), max_size=60), min_size=1, max_size=20))
def test_a_sentence_does_not_depend_on_its_batch(sentences, texts):
    assert_close(sentences(texts)[-1], sentences(texts[-1:])[0], **EXACT)
