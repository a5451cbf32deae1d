"""What a pack holds, and what it refuses. test_agreement.py checks its answers."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors import safe_open

import pipeline
from pipeline.report import baselines
from pipeline.runs.folder import write_manifest
from pipeline.runs.manifest import Blend
from tests.support.kinds import train_kind
from tests.support.project import invoke, ok, refused

QUESTION = "What color is it?"
RELEASED = sorted((Path(__file__).parents[1] / "released").glob("format-[12].zip"))


def members_of(pack):
    with safe_open(pack, "pt") as file:
        return json.loads(file.metadata()["note"])["members"]


@pytest.mark.parametrize("kind", ["relation", "attention-gamma", "fit-best"])
def test_a_pack_tells_nothing_of_the_data(project, tiny, kind):
    rare = "Is that a wart?"  # a question of five pictures or more may be an example
    with Path("train.csv").open("a") as file:
        file.writelines(f"{number}.png,{rare},no\n" for number in range(9, 13))
    ok("pack", "--run", train_kind(kind, tiny), "--output", "model.vqa")
    content = Path("model.vqa").read_bytes()
    for secret in (project.name, tiny["blip"].parent.name, rare, ".csv", ".png", ".zarr"):
        assert secret.encode() not in content
    for member in members_of("model.vqa"):
        assert not {"last.safetensors", "trained_on.safetensors"} & member["files"].keys()


def test_a_sum_of_runs_keeps_a_shared_encoder_once(project, tiny):
    weights, run = {"a": 0.3, "b": 0.5, "c": -0.7}, Path("runs/sum")
    for name, kind in zip(weights, ("siglip", "blip", "siglip"), strict=True):
        shutil.copytree(train_kind(f"{kind}-summary", tiny), run / name)
    write_manifest(run, Blend(members=weights, temperature=0.7, question_only=""))
    ok("pack", "--run", run, "--output", "model.vqa", "--new-choices")
    first, second, third = members_of("model.vqa")
    assert first["files"] == third["files"] != second["files"]
    choices = [["red"], ["a", "b", "c"]]  # a negative weight must not revive the padding
    rows = pipeline.load_run("model.vqa").predict("images/0.png", [QUESTION] * 2, choices)
    assert (rows[0]["prediction"], rows[0]["runner_up"]) == ("red", None)


@pytest.mark.parametrize("archive", RELEASED, ids=lambda path: path.stem)
def test_released_runs_are_packed_and_reported(archive):
    with zipfile.ZipFile(archive) as opened:
        opened.extractall()
    for name in ("default", "attention"):
        ok("pack", "--run", f"runs/{name}", "--output", "model.vqa")
        answers = pipeline.load_run("model.vqa").ask("images/0.png", QUESTION)
        expected = json.loads(Path("expected.json").read_text())[name]
        assert answers == [pytest.approx(answer, abs=1e-4) for answer in expected]
    assert ok("report", "--skip-baseline")["overall"] == ok("eval")["overall"]
    if Path("runs/imported").exists():
        assert "imported features" in refused("pack", "--run", "runs/imported", "--output", "x")


def test_a_changed_pack_is_refused(small):
    ok("pack", "--output", "model.vqa")
    whole = Path("model.vqa").read_bytes()
    marks = (b"xxh3-", b"checksum", b"green", b"F32")
    for at in (0, 9, *(whole.rindex(mark, 0, 50_000) for mark in marks), len(whole) - 1):
        Path("bad.vqa").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert "Copy it again" in refused("ask", "images/0.png", QUESTION, "--run", "bad.vqa")
    Path("bad.vqa").write_bytes(whole[:-1])
    for other in ("bad.vqa", "val.csv", "runs/default/best.safetensors"):
        assert "not a pack" in refused("ask", "images/0.png", QUESTION, "--run", other)
    assert "would replace" in refused("pack", "--output", "val.csv")


def test_a_pack_of_an_own_model_needs_trust(project, tiny, monkeypatch):
    assert (
        "--trust-code"
        in invoke("pack", "--run", train_kind("own", tiny), "--output", "own.vqa").stderr
    )
    monkeypatch.delitem(sys.modules, "examples.stacked_attention")
    assert "--trust-code" in refused("ask", "images/0.png", QUESTION, "--run", "own.vqa")
    assert "examples.stacked_attention" not in sys.modules


def test_blip_sees_only_a_sample_of_wrong_pictures(project, tiny, monkeypatch):
    monkeypatch.setattr(baselines, "BLIP_SAMPLE", 5)
    result = ok("report", train_kind("blip-summary", tiny), "--output", "page.html")
    assert result["other_image_questions"] == 5
    assert result["gain"] is not None
    assert "a sample of 5" in Path("page.html").read_text()
