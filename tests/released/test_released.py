"""Stores and runs as each released format wrote them. Never make these files again.

Their tensors repeat after 97 values, so that they zip well. expected.json holds what that release
read and answered.
"""

import json
import zipfile
from pathlib import Path

import pytest
import torch

from pipeline import FeatureStore
from tests.support.project import ok

RELEASED = Path(__file__).parent
SETTINGS = ("--set", "word_vectors=v.txt", "--set", "classifier_width=8", "--set", "precision=fp32")
NETWORK = ("--images", "images", "--backbone", "resnet18", "--weights", "w.safetensors")
NETWORK += ("--stage", 1, "--size", 32, "--precision", "fp32")
COMMANDS = {
    "default": ("train",),
    "paper": ("train", "--preset", "relation"),
    "attention": ("finetune", *NETWORK, "--blocks", "1:2", "--set", "model=relation"),
}


@pytest.fixture(params=sorted(RELEASED.glob("*.zip")), ids=lambda path: path.stem)
def expected(request):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


def test_a_store_opens_whole_and_can_be_added_to(expected):
    assert ok("verify")["images"] == 12
    read = FeatureStore("features.zarr").read(["0.png", "7.png"]).mean(2)
    torch.testing.assert_close(read, torch.tensor(expected["features"]))
    assert ok("extract", *NETWORK)["skipped"] == 12


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_answers_as_it_did_and_continues(expected, name):
    run = ("--run", f"runs/{name}")
    answers = ok("ask", "images/0.png", "What color is it?", *run)["answers"]
    assert answers == [pytest.approx(answer, abs=1e-4) for answer in expected[name]]
    assert ok("eval", *run)["questions"] == 18
    assert len(ok(*COMMANDS[name], *SETTINGS, *run, "--epochs", 2)["epochs"]) == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("held-out", ("--data", "tables/all.csv")),
        ("deep", ("--data", "tables/deep", "--features", "deep.zarr")),
        ("imported", ("--features", "imported.zarr")),
    ],
)
@pytest.mark.parametrize("expected", [RELEASED / "format-2.zip"], indirect=True)
def test_a_run_keeps_its_split_its_pixels_and_its_store(expected, name, options):
    run = ("--run", f"runs/{name}")
    results = json.loads(Path(ok("eval", *run)["results"]).read_text())
    kept = [{key: record[key] for key in ("question_id", "answer")} for record in results]
    assert kept == expected["results"][name]
    if name == "deep":
        answers = ok("ask", "deep/1.png", "What color is it?", *run)["answers"]
        assert answers == [pytest.approx(answer, abs=1e-4) for answer in expected[name]]
    assert len(ok("train", *options, *SETTINGS, *run, "--epochs", 2)["epochs"]) == 2


@pytest.mark.parametrize("expected", [RELEASED / "format-3.zip"], indirect=True)
@pytest.mark.parametrize("run", ["fit/run", "model.vqa"])
def test_a_run_of_fit_and_its_pack_answer_as_they_did(expected, run, float32):
    # Its expected.json was written in bfloat16. These are that release's answers in float32.
    frozen = {"green": 0.346075, "blue": 0.285563, "no": 0.210212, "red": 0.158150}
    answers = ok("ask", "images/0.png", "What color is it?", "--run", run)["answers"]
    assert dict(map(dict.values, answers)) == pytest.approx(frozen, abs=1e-4)
    assert ok("eval", "--run", "fit/run")["questions"] == 18
