"""Small generated inputs in the layouts that people have, without their pictures."""

import os
from pathlib import Path

import pytest

import pipeline
from pipeline.questions.dataset import submission_note
from pipeline.questions.discovery import find_data
from tests.support.project import invoke, ok, refused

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


COLOURS, TILE = ["red", "green", "blue", "yellow"], "What colour is the tile?"


@pytest.mark.parametrize(
    ("case", "options", "count", "answers"),
    [
        ("choices-are-letters", {"answer_keys": "letters"}, 4, list("CCCD")),
        ("choices-letter-prefix", {}, 8, COLOURS),
        ("count-differs-by-split", {}, 3, COLOURS[:3]),
        ("counts-as-floats", {}, 4, ["0.0", "1.0", "2.0", "3.0"]),
        ("hidden-answers", {}, 4, COLOURS),
        ("index-with-numeric-choices", {}, 4, list("2223")),
        ("letter-predictions", {}, 4, COLOURS),
        ("letters-and-digits", {}, 4, COLOURS),
        ("one-long-question", {}, 2, ["red", "blue"]),
        ("openai-image-url", {}, 4, COLOURS),
        ("picture-for-each-turn", {}, 8, ["red", "yes", "green"]),
        ("pipes-with-quote", {}, 81, COLOURS),
        ("prompt-completion", {}, 4, COLOURS),
        ("prompt-completion", {"columns": "question=prompt,answer=completion"}, 4, COLOURS),
        ("query-response", {}, 4, COLOURS),
        ("several-accepted-spellings", {}, 4, ["red, tan, grey", "green"]),
        ("some-rows-without-picture", {"columns": "id="}, 3, list("100")),
        ("statement-and-label", {"columns": "image=identifier,question=sentence"}, 4, ["True"]),
        (
            "workbook-shown-values",
            {},
            8,
            ["45%", "10:30", "$3.50", "3/4/2021", "TRUE", "3", "007", "1/2"],
        ),
    ],
)
def test_a_case_has_its_answers_and_its_right_results_score_100(case, options, count, answers):
    rows = find_data(CASES / case, **options).choose().table.to_pylist()
    assert len(rows) == count
    assert [row["answers"][0] for row in rows[: len(answers)]] == answers
    assert not any("<image>" in row["question"] for row in rows)
    assert all(row["answers"][0] in row["choices"] for row in rows if row["choices"])
    if (right := CASES / case / "right.json").exists() and case != "hidden-answers":
        assert pipeline.score(right, CASES / case, **options)["overall"] == 100


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("base64-pictures", (), ["row 2", "in base64", "data="]),
        ("choices-are-letters", (), ["--answer-keys letters", "--answer-keys text", "row 2"]),
        ("coco-qa-four-files", (), ["layout that is not read", "data="]),
        (
            "statement-and-label",
            ("--data", "dev.jsonl", "--columns", "image=identifier"),
            ["question=sentence", "question=query"],
        ),
    ],
)
def test_a_case_is_refused_with_its_cause(case, options, words):
    os.chdir(CASES / case)
    message = refused("data", *options)
    assert all(word in message for word in words), message
    assert len(message) < 600 and "fields found" not in message


def test_the_details_of_some_cases():
    def table(case, split="train"):
        return find_data(CASES / case).read(split).table.to_pylist()

    assert table("choices-letter-prefix")[0]["choices"] == COLOURS
    assert table("pipes-with-quote")[-1]["answers"] == ['"fish scale" glaze on the rim']
    for case in ("openai-image-url", "query-response"):
        assert (table(case)[0]["image"], table(case)[0]["question"]) == ("images/p0.png", TILE)
    assert not find_data(CASES / "hidden-answers").read("test").answered
    long = pipeline.score(CASES / "one-long-question/right.json", CASES / "one-long-question")
    assert (long["questions"], long["too_long"]) == (4, 0)
    shown = ok("data", "--data", CASES / "some-rows-without-picture", "--columns", "id=")
    assert shown["splits"]["all"]["no_picture"] == 1
