"""Every command that computes, for every kind of model and encoder, against the CPU.

test_devices.py runs this file in a process of its own, with TEST_DEVICE set to `cuda`, `mps`,
`pretend-cuda` or `pretend-mps`.
"""

import base64
import json
import os
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.models import interface
from tests.support import checkpoints, pretend_gpu
from tests.support.project import SMALL, TINY, ok, relative_error, settings, write_project
from tests.support.server import send, serving

pytestmark = pytest.mark.usefixtures("two_members")
PRETEND, _, DEVICE = os.environ["TEST_DEVICE"].rpartition("-")
ON_DEVICE, ON_CPU = ("--device", DEVICE), ("--device", "cpu")
EXACT = ("--precision", "fp32")
QUESTION, CHOICES = "Is it mostly teal?", "yes,no,perhaps"  # a new word, and a new answer
LIGHT = settings(sentence_encoder="sentence_encoder", classifier_width=16)
OWN = settings(model="examples.stacked_attention:StackedAttention", **{"model.width": 16})
WORDS = settings(word_vectors="none", classifier_width=16)

# 88 px are 11×11 places, which no whole factor pools to the light model's 6×6 or the prior's 7×7.
ENCODERS = {
    "resnet": TINY,
    "siglip": ("--weights", "siglip", "--size", 88),
    "clip": ("--weights", "clip"),
    "dinov2": ("--weights", "dinov2", "--size", 88),
    "blip": ("--weights", "blip"),
    "timm": ("--weights", "timm"),
    "biomedclip": ("--weights", "biomedclip"),
}
TRAININGS = {
    "relation": ("resnet", *SMALL),
    "updown": ("resnet", *WORDS, *settings(model="updown", loss="binary", optimizer="adamax")),
    "question-only": ("resnet", *SMALL, *settings(image="false")),
    "own": ("resnet", *OWN, "--set", "word_vectors=none"),
    "relation-with-prior": ("siglip", *SMALL),
    "light-on-resnet": ("resnet", *LIGHT, "--set", "model=light"),
    "summary": ("siglip", *LIGHT, "--set", "glimpses=false"),
    **{name: (name, *LIGHT) for name in ("siglip", "clip", "dinov2", "blip", "biomedclip")},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("devices")
    write_project(made, 12)
    for name in ("siglip", "clip", "dinov2", "blip", "biomedclip", "sentence_encoder"):
        getattr(checkpoints, f"make_{name}")(made / name)
    checkpoints.make_timm(made / "timm", "test_efficientnet")
    if PRETEND:
        pretend_gpu.install(DEVICE)
    return made


@pytest.fixture(autouse=True)
def devices_used(folder, in_own_folder, monkeypatch):
    """Where each batch was when a model got it."""
    monkeypatch.chdir(folder)
    used, arithmetic = set(), interface.arithmetic

    def noting(shape, batch):
        used.add(batch.words.tokens.device.type)
        return arithmetic(shape, batch)

    monkeypatch.setattr(interface, "arithmetic", noting)
    return used


def store(encoder):
    ok(
        "extract",
        "--images",
        "images",
        *ENCODERS[encoder],
        *EXACT,
        *ON_DEVICE,
        "--features",
        encoder + ".zarr",
    )
    return ("--features", f"{encoder}.zarr")


def chances(answers):
    return {answer["answer"]: answer["probability"] for answer in answers}


def check_answering(run, used, features=()):
    """Every interface runs on the device, and says what the CPU says."""
    assert used == {DEVICE}
    model, picture = ("--run", run), Path("images/3.png")
    scored = ok("eval", *model, *features, "--split", "test", *ON_DEVICE)
    ok("pack", *model, "--output", "model.vqa", *ON_DEVICE)
    packed = ("--run", "model.vqa", "--trust-code", "--images", "images", "--data", "test.csv")
    assert ok("eval", *packed, *ON_DEVICE)["overall"] == scored["overall"]
    ok("predict", *packed, "--output", "out.json", *ON_DEVICE)
    rows = json.loads(Path("out.json").read_text())
    asked = ok("ask", picture, QUESTION, *model, "--choices", CHOICES, *ON_DEVICE)["answers"]
    with serving(run, device=DEVICE) as port:
        status, served = send(port, image=picture, question=QUESTION, explain=1)
    assert (status, used) == (200, {DEVICE})

    cpu = pipeline.load_run(run, device="cpu")
    expected = cpu.predict(
        [f"images/{row['image']}" for row in rows], [r["question"] for r in rows]
    )
    # Features are rounded to 8 bits. Another device's sums put a few on the other side of a step.
    close = {"abs": 1e-4 if PRETEND else 1e-3}
    assert [r["confidence"] for r in rows] == pytest.approx(
        [r["confidence"] for r in expected], **close
    )
    for found, choices in ((asked, CHOICES.split(",")), (served["answers"], None)):
        assert chances(found) == pytest.approx(
            chances(cpu.ask(picture, QUESTION, 5, choices)), **close
        )


@pytest.mark.parametrize("encoder", ENCODERS)
def test_extract(encoder):
    extract = ("extract", "--images", "images", *ENCODERS[encoder], "--storage", "float16")
    ok(*extract, "--features", f"{encoder}-cpu.zarr", *ON_CPU, *EXACT)
    cpu = pipeline.FeatureStore(f"{encoder}-cpu.zarr")
    for precision, bound in (("fp32", 1e-3), ("auto", 0.01), ("int8", 0.2)):
        path = f"{encoder}-{precision}.zarr"
        ok(*extract, "--features", path, "--precision", precision, *ON_DEVICE)
        found = pipeline.FeatureStore(path).read(cpu.images)
        assert relative_error(found, cpu.read(cpu.images)) < bound


@pytest.mark.parametrize("kind", TRAININGS)
def test_train(kind, devices_used):
    encoder, *options = TRAININGS[kind]
    train = ("train", *store(encoder), *options, "--set", "precision=fp32", "--run", f"runs/{kind}")
    ok(*train, "--epochs", 1, *ON_DEVICE)
    assert len(ok(*train, "--epochs", 2, *ON_DEVICE)["epochs"]) == 2  # it continues there
    check_answering(f"runs/{kind}", devices_used)
    assert len(ok(*train, "--epochs", 3, *ON_CPU)["epochs"]) == 3


@pytest.mark.parametrize("modulation", ["none", "gamma", "beta"])
def test_finetune(modulation, devices_used):
    run, network = (
        f"runs/{modulation}",
        (*TINY, *EXACT, "--blocks", "2:2", "--modulation", modulation),
    )
    exact = settings(precision="fp32", epochs=1)
    ok("finetune", "--images", "images", *network, *WORDS, *exact, "--run", run, *ON_DEVICE)
    check_answering(run, devices_used)
    if modulation == "none":
        tuned = ("--attention", run, "--features", "tuned.zarr")
        assert ok("extract", "--images", "images", *tuned, *ON_DEVICE)["extracted"] == 12


def test_fit(devices_used):
    weights = ("--weights", "siglip", "--blip-weights", "blip", *EXACT)
    small = (*LIGHT, *settings(epochs=1, precision="fp32"))
    ok("fit", "--images", "images", *weights, *small, "--run", "fitted/run", *ON_DEVICE)
    check_answering("fitted/run", devices_used)


def test_the_defaults_choose_cuda_and_its_own_precision(devices_used):
    device = () if DEVICE == "cuda" else ON_DEVICE
    ok("fit", "--images", "images", "--weights", "siglip", *LIGHT, "--set", "epochs=1", *device)
    ok("ask", "images/3.png", QUESTION, *device)
    assert devices_used == {DEVICE}


def test_report_folds_ablate_and_a_plot(devices_used):
    train = ("train", *store("resnet"), *SMALL, "--epochs", 1, *ON_DEVICE)
    assert len(ok(*train, "--folds", 2, "--run", "runs/folds")["folds"]) == 2
    ok(*train, "--run", "runs/reported")
    assert ok("report", "runs/reported", *ON_DEVICE)["gain"] is not None
    ok("ask", "images/3.png", QUESTION, "--run", "runs/reported", "--plot", "why.png", *ON_DEVICE)
    Path("table.toml").write_text("[blind]\nimage = false\n")
    ablate = ("ablate", "table.toml", *store("resnet"), *SMALL, "--epochs", 1, "--seeds", 1)
    assert ok(*ablate, *ON_DEVICE)["variants"]
    assert devices_used == {DEVICE}


def test_imported_boxes(devices_used):
    write_boxes(Path("boxes.tsv"))
    ok("import", "boxes.tsv", "--features", "boxes.zarr")
    for name, model in (("relation", SMALL), ("light", (*LIGHT, "--set", "model=light"))):
        run = ("--run", f"runs/boxes-{name}")
        ok("train", "--features", "boxes.zarr", *model, *run, "--epochs", 1, *ON_DEVICE)
        assert ok("eval", *run, *ON_DEVICE)["questions"] == 18
    assert devices_used == {DEVICE}


def write_boxes(path):
    """Bottom-up features, with another number of boxes for each picture."""
    random, lines = np.random.default_rng(0), []
    for number in range(12):
        count = 3 + number % 4
        arrays = (random.random((count, width), np.float32) for width in (4, 16))
        cells = (base64.b64encode(array.tobytes()).decode() for array in arrays)
        lines.append("\t".join([str(number), "48", "40", str(count), *cells]))
    path.write_text("\n".join(lines))
