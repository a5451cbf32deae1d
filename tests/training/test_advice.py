"""What `train`, `eval` and `report` say of the questions must be true, and must name the place."""

from pathlib import Path

import pytest

from tests.support.project import SMALL, invoke, ok, refused

TRAIN = ("train", *SMALL, "--epochs", 1)


@pytest.mark.parametrize(("edited", "other"), [("val", "train"), ("train", "val")])
def test_the_file_that_was_edited_is_named(trained, edited, other):
    file = Path(f"{edited}.csv")
    file.write_text(file.read_text().replace(",red", ",pink", 1))
    message = refused("train")
    assert f"{edited}.csv have changed" in message and f"{other}.csv" not in message


def test_folds_say_that_val_is_among_them(project):
    said = invoke(*TRAIN, "--folds", 2).stderr
    assert "train and val are dealt into 2 folds" in said and "not used" not in said


def test_a_question_that_was_trained_on_is_named_and_omitted_ones_are_counted(trained):
    with Path("val.csv").open("a") as file:
        file.write(f"9.png,Name the tint,red\n3.png,{'w ' * 101},red\n")
    said = invoke("eval").stdout
    assert "TRAINED ON 1 of" in said and "'Name the tint' about 9.png" in said
    assert "leaves out 1 more of the questions, which are longer than 100 words" in said


def test_runs_are_compared_whatever_the_ids_and_order_of_their_questions(trained):
    header, *lines = Path("val.csv").read_text().splitlines()
    renamed = [f"id,{header}", *(f"q{n},{line}" for n, line in enumerate(reversed(lines)))]
    Path("other.csv").write_text("\n".join(renamed))
    ok("train", "--data", "train=train.csv", "--data", "val=other.csv", "--run", "b", "--epochs", 6)
    first, second = ok("report", "runs/default", "b", "--skip-baseline")["runs"]
    assert (second["overall"], second["difference"]["high"]) == (first["overall"], 0)
    Path("other.csv").write_text("\n".join(renamed[:-1]))
    compared = ok("report", "runs/default", "b", "--skip-baseline")  # on the first run's questions
    assert (compared["questions"], compared["runs"][1]["overall"]) == (18, first["overall"])


def test_the_report_of_a_run_that_was_not_calibrated_speaks_of_no_confidence(project):
    ok(*TRAIN, "--set", "splits=train,val")
    result = ok("report", "--split", "test", "--skip-baseline")
    page = Path(result["report"]).read_text()
    assert "uncalibrated probability" in page and "confidence" not in page.lower()
