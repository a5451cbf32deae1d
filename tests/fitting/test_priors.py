import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import structs
from torch.nn.functional import adaptive_avg_pool2d, normalize
from torch.testing import assert_close

import pipeline
from pipeline.encoders.pretrained import adapter_of
from pipeline.inference.evaluation import evaluate_run
from pipeline.models.catalogue import build_model
from pipeline.models.interface import Shape
from pipeline.priors.blip import Blip
from pipeline.priors.grounding import Lexicon, text_vectors
from pipeline.runs.folder import Run, open_run
from pipeline.settings import ModelSettings
from pipeline.training import fixed_files
from tests.models.test_models import IMAGE_OF, QUESTIONS, batch_of
from tests.pretrained.support import EXACT, TEXTS, original, read
from tests.support.checkpoints import tokenizer
from tests.support.project import SMALL, ok, relative_error, settings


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
    done = evaluate_run(open_run(Path("runs/default")), "val", None, None, torch.device("cpu"))
    assert done.overall == max(epoch["val_accuracy"] for epoch in history)
    shutil.rmtree("features.zarr")
    run, table = pipeline.load_run("runs/default"), done.split.table.to_pydict()
    rows = run.predict([f"images/{name}" for name in table["image"]], table["question"])
    assert [row["prediction"] for row in rows] == done.answers
    assert [row["confidence"] for row in rows] == pytest.approx(done.confidence, abs=1e-4)
    (explained,) = run.explain("images/0.png", "What color is it?", choices=["red", "teal", "dog"])
    chances = [answer.probability for answer in explained.answers]
    assert (len(set(chances)), min(chances) > 0) == (3, True)
    assert explained.attention.shape == manifest.identity.grid


def test_blips_prior_is_computed_once(project, tiny, monkeypatch):
    train, read, asked = extracted(tiny, "blip"), Blip.read, []
    monkeypatch.setattr(Blip, "read", lambda s, f, texts: asked.extend(texts) or read(s, f, texts))
    ok(*train, "--epochs", 2)
    ok(*train, "--epochs", 1, "--run", "again", "--seed", 1)
    evaluate_run(open_run(Path("again")), "val", None, None, torch.device("cpu"))
    assert len(asked) == 45 + 18
    ok(*train, "--epochs", 1, "--run", "plain", "--set", "prior=false")
    assert not Path("plain/text.safetensors").exists()


class Unrounded(dict):
    """In place of the cache, whose float16 rows would move a prior by a few thousandths."""

    def __init__(self, *_):
        pass

    def missing(self, keys):
        return [at for at, key in enumerate(keys) if key not in self]

    def make_room(self, size):
        pass

    def put(self, keys, values):
        self.update(zip(keys, values, strict=True))

    def get(self, keys):
        return torch.stack([self[key] for key in keys])


CPU = torch.device("cpu")
NEW = ["teal", "blue_square"]


@pytest.fixture
def given(project, tiny, monkeypatch):
    """What a model gets for val with two new choices, and what a slow version starts from."""

    def train(family):
        monkeypatch.setattr("pipeline.priors.interface.Cache", Unrounded)
        ok(*extracted(tiny, family), "--epochs", 1)
        done = evaluate_run(open_run(Path("runs/default")), "val", None, None, torch.device("cpu"))
        store, table = pipeline.FeatureStore("features.zarr"), done.split.table.to_pydict()
        batch = done.inputs[0].batch(np.arange(len(table["image"])), NEW)
        answers = [answer.replace("_", " ") for answer in (*done.model.vocabulary.answers, *NEW)]
        return batch, table, answers, lambda name: store.read_coded(store.keys([name]))[0].decode()

    return train


def centred(priors):
    """On the trained answers, so that new choices change no other answer's prior."""
    return priors - priors[..., : -len(NEW)].mean(-1, keepdim=True)


def test_siglips_likenesses_are_those_of_a_slow_version(given, tiny):
    (batch, table, answers, stored), model = given("siglip"), original(tiny["siglip"])
    split = tokenizer("$A [SEP]")
    split.enable_padding(length=32)
    ids = torch.tensor([split.encode(f"a photo of {answer}.").ids for answer in answers])
    texts = normalize(model.get_text_features(ids).pooler_output)

    def seen(name):
        """The picture's vector, and the likeness of it, its best places and its mean place."""
        whole, maps = normalize(model.vision_model.head(stored(name)))[0], stored(name).mT
        places = adaptive_avg_pool2d(maps.unflatten(2, (4, 4)), 7).flatten(2)[0].T
        each = normalize(model.vision_model.head(places[:, None])) @ texts.T
        return whole, torch.stack([texts @ whole, each.topk(4, 0).values.mean(0), each.mean(0)])

    names = {line.split(",")[0] for line in Path("train.csv").read_text().splitlines()[1:]}
    training = torch.stack([seen(name)[1] for name in names])
    usual, trained = training[:, [0, 2]].mean(0), training[:, :2, : -len(NEW)]
    spreads = trained.var(0, correction=0).mean(1).sqrt().clamp_min(2e-3)
    wholes, likeness = map(torch.stack, zip(*map(seen, table["image"]), strict=True))
    assert_close(batch.summary, wholes, **EXACT)
    assert_close(batch.priors, centred((likeness[:, :2] - usual) / spreads[:, None]), **EXACT)

    # In the shared space, the whole picture is as like one answer against another as before.
    places, _, _, answer_vectors = batch.grounds[:4]
    grounded = batch.images.spread(places[:, 0]) @ answer_vectors[: -len(NEW)].T
    expected = likeness[:, 0, : -len(NEW)] - usual[0, : -len(NEW)]
    both = (normalize((x - x.mean(1, keepdim=True)).flatten(), dim=0) for x in (grounded, expected))
    assert_close(*both, atol=1e-3, rtol=0)


def test_rare_texts_are_estimated_from_their_sentence_vectors():
    """Here the tower is a linear map of them, which the estimate must nearly recover."""
    torch.manual_seed(0)
    sentences, names = normalize(torch.randn(400, 6)), [str(n) for n in range(400)]
    true, read = normalize(sentences @ torch.linalg.qr(torch.randn(9, 6))[0].T), []

    def tower(texts):
        read.extend(texts)
        return true[[*map(int, texts)]]

    lexicon = Lexicon([], names[:300], lambda texts: sentences[[*map(int, texts)]])
    found = text_vectors(names[250:], lexicon, tower)[0]
    assert read == names[:300] and torch.equal(found[:50], true[250:300])
    assert_close(found[50:], true[300:], atol=0.01, rtol=0)


@pytest.mark.parametrize("family", ["siglip", "blip"])
def test_a_prior_in_fewer_bits_stays_near_that_in_float32(given, family):
    batch, table, *_ = given(family)
    frozen = evaluate_run(open_run(Path("runs/default")), "val", None, None, CPU).inputs[0]
    for precision in ("bf16", "int8"):
        own = frozen.frozen.prior
        spec = structs.replace(own.spec, precision=precision)
        look = type(own)(spec, own._weights, own.state, CPU).lookup(frozen, ())
        found = look(np.arange(len(table["image"])), NEW)
        assert relative_error(found.summary, batch.summary) < 0.05
        assert relative_error(found.priors, batch.priors) < 0.1


def test_blips_chances_and_meanings_are_those_of_a_slow_version(given, tiny):
    (batch, table, answers, stored), model = given("blip"), original(tiny["blip"])
    start, head = model.config.text_config.bos_token_id, model.text_decoder.cls.predictions
    words = normalize(head.decoder.weight - head.decoder.weight.mean(0))
    spelt = [tokenizer().encode(answer, add_special_tokens=False).ids for answer in answers]
    meanings = normalize(torch.stack([words[ids].mean(0) for ids in spelt]))
    for row, (name, question) in enumerate(zip(table["image"], table["question"], strict=True)):
        asked = torch.tensor([[start + 1, *tokenizer().encode(question).ids[1:]]])
        states = model.text_encoder(asked, encoder_hidden_states=stored(name))[0]
        said = model.text_decoder.bert(torch.tensor([[start]]), encoder_hidden_states=states)[0][
            0, 0
        ]
        chances, likeliest = head(said).log_softmax(0), head(said).topk(32)
        meaning = normalize(likeliest.values.softmax(0) @ words[likeliest.indices], dim=0)
        priors = torch.stack([chances[[ids[0] for ids in spelt]], meanings @ meaning / 0.08])
        assert_close(batch.summary[row], torch.cat([states[0, 0], head.transform(said)]), **EXACT)
        assert_close(batch.priors[row], centred(priors), **EXACT)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_blips_reading_of_a_question_does_not_depend_on_the_others(tiny, precision):
    blip = Blip(adapter_of(*read(tiny["blip"])), torch.device("cpu"), precision)
    picture = torch.linspace(-2, 2, 17 * 32).sin().view(17, 32)
    together = blip.read(picture, TEXTS * 10)
    for row, question in enumerate(TEXTS):
        for alone, among in zip(blip.read(picture, [question]), together, strict=True):
            assert_close(alone[0], among[row], **EXACT)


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
