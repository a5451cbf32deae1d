"""Small generated inputs in the layouts that people have, without their pictures."""

import os
from pathlib import Path

import pytest

import pipeline
from pipeline.questions.dataset import submission_note
from pipeline.questions.discovery import find_data
from tests.support.project import invoke, ok

CASES = Path(__file__).parent / "cases"
USUAL, WITH_TEST = {"train": 4, "val": 2}, {"train": 4, "val": 2, "test": 2}


@pytest.mark.parametrize(
    ("case", "counts", "image", "answers"),
    [
        ("answers-by-id", USUAL, "t0", ["red"]),
        ("choices-beside-answer", USUAL, "t0.png", ["red"]),
        ("clevr-layout", USUAL, "t0.png", ["red"]),
        ("conversations", USUAL, "t0.png", ["red"]),
        ("five-answers", {"train": 40, "val": 8}, "p0.png", ["red"] * 5),
        ("headerless-pipes", USUAL, "t0", ["red"]),
        ("hf-class-label", USUAL, "t0.png", ["red"]),
        ("hf-imagefolder", WITH_TEST, "train/0.png", ["red"]),
        (
            "hf-parquet-embedded",
            {"train": 4, "test": 2},
            "content:a1ccee4f08e06340b1ba45f9b4e96336",
            ["red"],
        ),
        ("hf-parquet-shards", {"train": 6, "val": 2}, "t0.png", ["red"]),
        ("label-studio-cell", {"val": 2}, "t4.png", ["red", "crimson"]),
        ("leak-copies", {"all": 80}, "p0.png", ["yellow"]),
        ("list-of-lists", USUAL, "t0", ["red"]),
        ("one-blank-answer", USUAL, "t0.png", ["red"]),
        ("query-label-columns", USUAL, "t0.png", ["red"]),
        ("records-under-data", USUAL, "t0", ["red"] * 10),
        ("same-names-in-each-split", {"train": 4, "test": 2}, "0", ["red"]),
        ("split-column", {"train": 24, "val": 12, "test": 12}, "p0.png", ["red"]),
        ("split-named-eval", {"train": 4, "val": 4}, "t0.png", ["red"]),
        ("split-named-validate", WITH_TEST, "t0.png", ["red"]),
        (
            "test-dev-submission",
            WITH_TEST | {"test-dev": 1},
            "COCO_train2014_000000000000",
            ["red"] * 10,
        ),
        ("two-folders", {"train": 24, "val": 8}, "train/images/0.png", ["red"]),
        ("two-lists", {"train": 4, "test": 2}, "t0", ["red"] * 10),
        ("xlsx", {"train": 4}, "t0.png", ["red"]),
    ],
)
def test_a_case_is_read_unasked_and_found_again(case, counts, image, answers):
    os.chdir(CASES / case)
    shown = ok("data")
    assert {name: split["questions"] for name, split in shown["splits"].items()} == counts
    first = next(iter(shown["splits"].values()))["first"]
    assert (first["image"], first["answers"]) == (image, answers)
    assert first["question"].startswith(("Which paint", "What c"))
    assert shown["passed_over"] == (["data.csv"] if case == "split-named-eval" else [])
    assert image in invoke("data").stdout
    again = find_data(find_data().given)
    assert {name: len(again.read(name)) for name in again.splits} == counts


@pytest.mark.parametrize(
    ("case", "results", "split", "overall"),
    [
        ("choices-beside-answer", "right", None, 100),
        ("choices-beside-answer", "wrong", None, 0),
        ("exact-match-drops-signs", "wrong", None, 0),
        ("hf-parquet-embedded", "right", "test", 100),
        ("label-studio-cell", "right", None, 100),
    ],
)
def test_a_cases_results_score(case, results, split, overall):
    assert (
        pipeline.score(CASES / case / f"{results}.json", CASES / case, split)["overall"] == overall
    )


def test_five_answers_in_another_letter_case_are_right():
    val = find_data(CASES / "five-answers").choose().table.to_pylist()
    scores = pipeline.score({r["id"]: r["answers"][0].lower() for r in val}, CASES / "five-answers")
    assert (scores["overall"], scores["rule"]) == (100, "consensus")


def test_test_dev_is_not_for_submitting():
    data = find_data(CASES / "test-dev-submission")
    assert "--split test" in submission_note(data, data.read("test-dev"))
    assert submission_note(data, data.read("test")) is None


def test_slake_as_published(shared):
    splits = ok("data", "--data", shared / "slake" / "published")["splits"]
    counts = {name: (split["questions"], split["blank"]) for name, split in splits.items()}
    assert counts == {"train": (9834, 1), "val": (2099, 0), "test": (2094, 0)}
