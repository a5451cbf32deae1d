"""What is held out, what is scored, and what is said about leaks."""

import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from tests.support.project import SMALL, TINY, invoke, ok, picture, refused

TRAIN = ("train", *SMALL, "--epochs", 1)


def lines(name):
    return Path(name).read_text().splitlines()[1:]


def write(name, rows, header="image,question,answer"):
    Path(name).write_text("\n".join([header, *rows, ""]))


@pytest.fixture
def one_table(project):
    rows = [row for name in ("train", "val", "test") for row in lines(f"{name}.csv")]
    for name in ("train", "val", "test"):
        Path(f"{name}.csv").unlink()
    write("data.csv", rows)
    return rows


def test_order_spelling_and_copies_change_no_split_and_no_score(one_table):
    for number in range(24):
        shutil.copy(f"images/{number}.png", f"images/copy {number}.png")
    ok("extract", "--images", "images", *TINY)
    spellings = ("{}.png", "{}", "images/{}.PNG", ".\\{}.png", "copy {}.png")

    def outcome():
        shutil.rmtree("runs", ignore_errors=True)
        epoch = ok(*TRAIN)["epochs"][0]
        scores = ok("eval")
        results = json.loads(Path(scores["results"]).read_text())
        names = [record["image"] for record in results]
        keys = pipeline.FeatureStore("features.zarr").keys(names)
        answers = sorted(
            (k, r["question"], r["answer"]) for k, r in zip(keys, results, strict=True)
        )
        return epoch["loss"], scores["overall"], scores["trained_on_images"], answers

    expected = outcome()
    assert (expected[2], len(expected[3])) == (0, 6)

    @settings(max_examples=4)
    @given(st.integers(0, 999))
    def check(seed):
        chance = random.Random(seed)
        rows = [row.split(".png", 1) for row in chance.sample(one_table, len(one_table))]
        write("data.csv", [chance.choice(spellings).format(n) + rest for n, rest in rows])
        assert outcome() == expected

    check()


def test_another_file_is_scored_whole_and_into_its_own_results(one_table):
    ok(*TRAIN)
    own = ok("eval")
    assert ok("eval", "--data", "data.csv") == own
    assert ok("eval", "--results", own["results"])["overall"] == own["overall"]
    kept = Path(own["results"]).read_bytes()
    Path("later").mkdir()
    for name in ("later/new.csv", "later/val.csv"):
        write(name, [row.replace(",", ",Again: ", 1) for row in one_table[:30]])
        other = ok("eval", "--data", name)
        assert (other["questions"], other["trained_on"]) == (30, 0)
        assert other["trained_on_images"] >= 8
        assert "pictures" in other["warnings"][0]
    assert Path(own["results"]).read_bytes() == kept
    assert "one table" in refused("eval", "--split", "test")


def test_a_file_of_the_runs_own_data_is_its_split(trained):
    assert ok("eval", "--data", "test.csv")["split"] == "test"
    assert ok("eval", "--data", "train.csv")["split"] == "val"  # as `train --data` was given it
    assert ok("eval", "--data", "train.csv", "--split", "train")["trained_on"] == 45


def test_a_trained_question_is_known_whatever_its_case_and_punctuation(trained):
    write("test.csv", ["9.png,what COLOR is it,red", "9.png,What colour is it?,red", "0.png,x,red"])
    scores = ok("eval", "--split", "test")
    assert (scores["trained_on"], scores["trained_on_images"], scores["images"]) == (1, 1, 2)


def test_training_says_what_val_shares(project):
    write(
        "train.csv",
        [f"{row},p{at // 9}" for at, row in enumerate(lines("train.csv"))],
        h := "image,question,answer,patient",
    )
    write("val.csv", ["9.png,Is it new?,no,p7", "3.png,Is it new?,no,p1"], h)
    done = invoke(*TRAIN, "--columns", "group=patient", "--json")
    assert json.loads(done.stdout)["trained_on_images"] == 1
    assert "1 of the 2 pictures" in done.stderr
    assert "1 groups are both trained on and in 'val': p1" in done.stderr


def test_folds_keep_groups_apart_choose_elsewhere_and_continue(one_table):
    rows = [f"{row},p{int(row.split('.')[0]) // 2}" for row in one_table]
    write("data.csv", rows, "image,question,answer,patient")
    command = (*TRAIN, "--folds", 3, "--columns", "group=patient")
    result, patients = ok(*command), []
    for fold in result["folds"]:
        scores = ok("eval", "--run", fold["run"])
        assert (scores["overall"], scores["trained_on_images"]) == (fold["overall"], 0)
        sides = (
            ok("eval", "--run", fold["run"], "--split", name) for name in ("fold", "val", "train")
        )
        seen = [
            {
                int(r["image"].split(".")[0]) // 2
                for r in json.loads(Path(side["results"]).read_text())
            }
            for side in sides
        ]
        assert sum(map(len, seen)) == len(set.union(*seen)) == 12
        patients += seen[0]
    assert sorted(patients) == list(range(12))
    mean = sum(fold["overall"] * fold["questions"] for fold in result["folds"]) / 72
    assert result["interval"][0] <= result["overall"] <= result["interval"][1]
    assert result["overall"] == pytest.approx(mean, abs=0.02)
    written = Path("runs/default/fold-1/last.safetensors").stat().st_mtime_ns
    shutil.rmtree("runs/default/fold-3")
    assert ok(*command) == result
    assert Path("runs/default/fold-1/last.safetensors").stat().st_mtime_ns == written
    assert "folds: has 3, asked for 4" in refused(*TRAIN, "--folds", 4)
    assert "fold-1" in refused("eval")


def test_missing_pictures_are_left_out_only_when_asked_and_always_counted(project):
    for name in ("train.csv", "val.csv"):
        write(name, [*lines(name), "gone.png,what,x", "gone.png,why,x"])
    assert "--skip-missing" in refused(*TRAIN)
    assert ok(*TRAIN, "--skip-missing")["left_out"] == 4
    scores = ok("eval")
    assert (scores["questions"], scores["left_out"]) == (18, 2)


def test_a_val_that_is_the_test_set_chooses_no_epoch(project, monkeypatch):
    monkeypatch.setattr("pipeline.questions.dataset.DataSet.held_back", True)
    history = ok(*TRAIN)["epochs"]
    held = ok("eval", "--split", "inner")
    assert (held["overall"], held["trained_on"]) == (history[0]["val_accuracy"], 0)
    assert (held["questions"], ok("eval")["questions"]) == (6, 18)


def test_an_edited_picture_is_not_scored_by_its_old_features(trained):
    picture(99).save("images/4.png")
    assert "4.png" in refused("eval")
    shutil.rmtree("images")
    assert ok("eval")["questions"] == 18


def test_a_run_copied_into_another_project_is_not_scored_there_unasked(trained):
    shutil.copytree(".", "other", ignore=shutil.ignore_patterns("other"))
    assert ok("eval", "--run", "other/runs/default")["questions"] == 18  # the whole project moved
    write("other/train.csv", [row.replace(",", ",Other: ", 1) for row in lines("train.csv")])
    assert "is not what it was trained on" in refused("eval", "--run", "other/runs/default")
    assert ok("eval", "--run", "other/runs/default", "--data", "other")["questions"] == 18


def test_a_presets_rule_is_not_for_a_users_table(project):
    ok(*TRAIN, "--preset", "relation")
    assert (ok("eval")["rule"], ok("eval", "--rule", "2016")["rule"]) == ("exact", "exact-vqa")
