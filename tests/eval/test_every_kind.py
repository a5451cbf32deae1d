"""Whatever made a run, its pack, `predict`, `ask` and `eval` give the same answers."""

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
from pipeline.runs.manifest import Average
from tests.support.project import invoke, ok, refused

QUESTION = "What color is it?"
RELEASED = sorted((Path(__file__).parents[1] / "released").glob("format-[12].zip"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def check_agreement(run):
    ok("pack", "--run", run, "--output", "model.vqa")
    scored = ok("eval", "--run", run, "--output", "eval.jsonl")
    table = ("--images", "images", "--data", "val.csv", "--output", "out.jsonl")
    assert ok("predict", *table, "--run", "model.vqa", "--trust-code")["predicted"] == 18
    rows = lines("out.jsonl")
    assert [row["prediction"] for row in rows] == [row["answer"] for row in lines("eval.jsonl")]
    assert ok("eval", "--results", "out.jsonl", "--data", "val.csv")["overall"] == scored["overall"]
    asking = ("ask", f"images/{rows[0]['image']}", rows[0]["question"], "--trust-code")
    assert ok(*asking, "--run", run)["confidence"] == pytest.approx(rows[0]["confidence"], abs=0.01)
    asking += ("--choices", "red,yellow")
    expected = [pytest.approx(one, abs=1e-4) for one in ok(*asking, "--run", run)["answers"]]
    assert ok(*asking, "--run", "model.vqa")["answers"] == expected


@pytest.mark.parametrize(
    "kind", ["relation", "blind", "own", "tuned", "modulated", "siglip", "blip-vqa"]
)
def test_all_agree_and_the_pack_tells_nothing(project, run_of, kind):
    check_agreement(run := run_of(kind))
    content = Path("model.vqa").read_bytes()
    for secret in (run.parents[2].name, run.parents[1].name, QUESTION, ".csv", ".png", ".zarr"):
        assert secret.encode() not in content
    with safe_open("model.vqa", "pt") as file:
        (member,) = json.loads(file.metadata()["note"])["members"]
    assert not {"last.safetensors", "trained_on.safetensors"} & member["files"].keys()
    assert ("tint" in member["vocabulary"]["words"]) == (kind not in ("siglip", "blip-vqa"))


def test_a_sum_of_runs_on_two_encoders(project, run_of):
    members = {"a": run_of("siglip"), "b": run_of("blip-vqa"), "c": run_of("siglip")}
    run = run_of("siglip").with_name("sum")
    for name, member in members.items():
        shutil.copytree(member, run / name)
    weights = {"a": 0.3, "b": 0.5, "c": -0.7}
    write_manifest(run, Average(members=weights, temperature=0.7, question_only=""))
    check_agreement(run)
    with safe_open("model.vqa", "pt") as file:
        first, second, third = json.loads(file.metadata()["note"])["members"]
    assert first["files"] == third["files"] != second["files"]
    rows = pipeline.load_run(run).predict(
        "images/0.png", [QUESTION] * 2, [["red"], ["a", "b", "c"]]
    )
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


def test_a_pack_of_an_own_model_needs_trust(project, run_of, monkeypatch):
    assert "--trust-code" in invoke("pack", "--run", run_of("own"), "--output", "own.vqa").stderr
    monkeypatch.delitem(sys.modules, "examples.stacked_attention")
    assert "--trust-code" in refused("ask", "images/0.png", QUESTION, "--run", "own.vqa")
    assert "examples.stacked_attention" not in sys.modules


def test_blip_sees_only_a_sample_of_wrong_pictures(run_of, monkeypatch):
    monkeypatch.setattr(baselines, "BLIP_SAMPLE", 5)
    result = ok("report", run_of("blip-vqa"), "--output", "page.html")
    assert result["other_image_questions"] == 5
    assert result["gain"] is not None
    assert "a sample of 5" in Path("page.html").read_text()
