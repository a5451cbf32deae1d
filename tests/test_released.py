"""Stores and runs as each released format wrote them. Never make these files again.

Their tensors repeat after 97 values, so that they zip well. expected.json holds what that release
read and answered.
"""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import ok

from pipeline import FeatureStore

SETTINGS = ("--set", "word_vectors=v.txt", "--set", "classifier_width=8", "--set", "precision=fp32")
NETWORK = ("--images", "images", "--backbone", "resnet18", "--weights", "w.safetensors")
NETWORK += ("--stage", 1, "--size", 32, "--precision", "fp32")
COMMANDS = {
    "default": ("train",),
    "paper": ("train", "--preset", "relation"),
    "attention": ("finetune", *NETWORK, "--blocks", "1:2", "--set", "model=relation"),
}


@pytest.fixture(params=sorted(Path(__file__).with_name("released").glob("*.zip")))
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
