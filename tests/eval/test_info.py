"""A run and its pack describe themselves."""

import shutil
import zipfile
from datetime import date
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.inference.card import suggested_threshold
from tests.released.test_released import RELEASED, SETTINGS
from tests.support.kinds import train_kind
from tests.support.project import SMALL, invoke, ok, refused, write_project
from tests.support.tables import read_rows

PRIVATE = "Is the wart of Ada Byron red?"


def test_a_fit_and_its_pack_say_the_same_but_for_paths(tmp_path, tiny):
    write_project(tmp_path)
    with Path("train.csv").open("a") as file:
        file.writelines(f"{number}.png,{PRIVATE},no\n" for number in (9, 9, 10, 11, 12))
    own = tiny | {"siglip": shutil.copytree(tiny["siglip"], "private-name")}
    Path("private-name/README.md").write_text("---\nlicense: other\nlicense_name: ours-1\n---\n")
    run = train_kind("fit", own)
    about, scored = ok("info", "--run", run), ok("eval", "--run", run, "--split", "val")
    assert (about["version"], about["trained"]) == (version("vqa-pipeline"), str(date.today()))
    assert (about["answers"], about["checks"]) == (5, ["picture", "question"])
    assert about["images"] >= 15 and about["questions"] == 3 * about["images"] + 5
    assert about["interval"][0] <= about["overall"] <= about["interval"][1]
    assert about["question_only"] is not None and about["rule"] == scored["rule"]
    licences = [(one["reads"], one["licence"]) for one in about["encoders"]]
    assert licences == [("picture", "ours-1"), ("question", None)]
    assert {"What color is it?", "Name the tint"} <= {*about["examples"]}

    ok("pack", "--run", run, "--output", "model.vqa")
    assert pipeline.info("model.vqa") == pipeline.load_run("model.vqa").info()
    assert pipeline.info("model.vqa") == about | {"data": None}
    packed = Path("model.vqa").read_bytes()
    assert PRIVATE.encode() not in packed and b"private-name" not in packed
    shown = invoke("info", "--run", "model.vqa").stdout
    assert "licence: ours-1" in shown and "Name the tint" in shown and "95% interval" in shown


def test_the_score_is_that_of_the_weights(small):
    about, scored = ok("info"), ok("eval", "--split", "val")
    assert (about["overall"], about["interval"]) == (scored["overall"], scored["interval"])
    shutil.copy("runs/default/card.safetensors", "earlier")
    ok("train", *SMALL, "--run", "runs/other", "--epochs", 1)
    shutil.copy("earlier", "runs/other/card.safetensors")  # as if it had trained on, and stopped
    stale = ok("info", "--run", "runs/other")
    assert stale["interval"] is None
    assert stale["overall"] == ok("eval", "--run", "runs/other", "--split", "val")["overall"]
    assert (stale["questions"], stale["images"]) == (about["questions"], about["images"])


def test_rare_questions_are_examples_only_in_the_folder(project):
    rows = [f"{n}.png,What tint has slide {n}?,{('red', 'blue')[n % 2]}" for n in range(9, 24)]
    Path("train.csv").write_text("\n".join(["image,question,answer", *rows]))
    ok("train", *SMALL, "--epochs", 1, "--set", "splits=train,val")
    ok("pack", "--output", "model.vqa")
    assert not any("slide" in text for text in ok("info", "--run", "model.vqa")["examples"])
    assert "not calibrated" in invoke("info").stdout and ok("info")["overall"] is None
    ok("train", *SMALL, "--epochs", 1, "--run", "rare")
    ok("pack", "--run", "rare", "--output", "rare.vqa")
    assert ok("info", "--run", "rare")["examples"] and not pipeline.info("rare.vqa")["examples"]


def test_an_earlier_release_tells_what_it_can_until_its_command_is_repeated():
    with zipfile.ZipFile(RELEASED / "format-3.zip") as archive:
        archive.extractall()
    packed, before = ok("info", "--run", "model.vqa"), ok("info")
    assert (packed["answers"], packed["overall"], packed["checks"]) == (4, None, [])
    assert (before["version"], before["checks"], before["interval"]) == (None, [], None)
    (epoch,) = read_rows("runs/default/metrics.jsonl")
    assert before["overall"] == epoch["val_accuracy"] and before["questions"]
    ok("pack", "--output", "again.vqa")
    assert pipeline.info("again.vqa") == before | {"data": None}
    ok("train", *SETTINGS)
    after = ok("info")
    assert after["overall"] == ok("eval")["overall"] and after["interval"]
    assert Path("runs/default/familiarity.safetensors").exists()


def test_what_is_no_model_is_refused():
    assert "There is no run" in refused("info")
    Path("notes.txt").write_text("hello")
    assert "not a pack" in refused("info", "--run", "notes.txt")


def test_the_threshold_halves_the_errors():
    confidence, scores = np.repeat([0.42, 0.9], 50), np.array([0, 1] * 25 + [1] * 45 + [0] * 5)
    found = suggested_threshold(confidence, scores)
    assert found == pytest.approx({"min_confidence": 0.45, "coverage": 50, "accuracy": 90})
    assert suggested_threshold(confidence, scores[::-1]) is None
    assert suggested_threshold(confidence, np.ones(100)) is None
