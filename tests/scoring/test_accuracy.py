import gzip
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.questions.answers import answer_class
from pipeline.questions.table import Split, make_table
from pipeline.scoring.accuracy import (
    is_official,
    question_scores,
    rule_in_words,
    soft_score,
    summarize,
)
from tests.support.project import ok, refused


def split_of(references):
    count = len(references)
    columns = {"id": list(map(str, range(count))), "image": ["a"] * count, "answers": references}
    return Split("val", "table", make_table(columns | {"question": ["q"] * count}, str))


@pytest.mark.parametrize("rule", ["2021", "2016"])
@pytest.mark.parametrize("name", ["real", "edge"])
def test_every_official_figure_is_matched(request, name, rule):
    generated = Path(__file__).parent / name
    folder = generated if name == "edge" else request.getfixturevalue("shared") / "scoring" / name
    expected = json.loads(gzip.decompress((folder / "expected.json.gz").read_bytes()))[rule]
    results = ("--results", folder / "results.json.gz")
    found = ok("eval", "--data", folder, *results, "--rule", rule, "--per-question")
    assert {key: found[key] for key in expected} == expected
    assert found["rule"] == rule


@pytest.mark.parametrize(
    ("references", "answer", "in_2021", "in_2016"),
    [
        (["yes"] * 10, "Yes", 0, 100),
        (["yes"] * 9 + ["no"], "Yes.", 100, 100),
        (["two"] * 2 + ["3"] * 8, "2", 60, 0),
        (["1000"] + ["x"] * 9, "1,000", 30, 30),
        (["don't"] * 3 + ["x"] * 7, "dont", 90, 90),
        (["t shirt"] * 4 + ["x"] * 6, "the T-shirt", 100, 100),
        (["The Cat"], "cat!", 100, 100),
        (["cat", "dog", "cow"], "dog", 100, 100),
        (["007"], "7", 0, 0),
    ],
)
def test_known_scores(references, answer, in_2021, in_2016):
    for rule, expected in (("2021", in_2021), ("2016", in_2016)):
        assert summarize(split_of([references]), [answer], rule)["overall"] == expected


def test_a_tie_rounds_away_from_zero_and_the_rule_is_named():
    summary = summarize(split_of([["a1"]] * 32), ["a1"] + ["b"] * 31)
    assert (summary["overall"], summary["rule"]) == (3.13, "exact")
    assert summarize(split_of([["x"], ["x"] * 4]), ["x", "x"], "2016")["rule"] == "2016+exact-vqa"
    assert "2016 rule; with fewer than four" in rule_in_words("2016+exact-vqa")


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        ("-5", "5", 0),
        ("A+", "A-", 0),
        ("<5", ">5", 0),
        ("None", "0", 0),
        ("x²", "x2", 0),
        ("Red", "red", 100),
        ("dark\u00a0 red", " Dark red", 100),
        ("Caf\u00e9", "cafe\u0301", 100),
    ],
)
def test_a_table_is_scored_by_the_one_equality(reference, answer, expected, count):
    assert summarize(split_of([[reference] * count]), [answer])["overall"] == expected
    assert (answer_class(reference) == answer_class(answer)) == bool(expected)


@pytest.mark.parametrize(
    ("kind", "rule", "overall"),
    [("vqa", "2021", 50), ("vizwiz", "2016", 100), ("gqa", "consensus", 50)],
)
def test_each_data_set_has_its_own_rule(kind, rule, overall):
    split = replace(split_of([["yes"] * 10, ["2"] * 9 + ["3"]]), kind=kind)
    summary = summarize(split, ["Yes", "two"])
    assert (summary["rule"], summary["overall"], is_official(split)) == (
        rule,
        overall,
        kind != "gqa",
    )


@given(st.lists(st.lists(st.sampled_from("xyz"), min_size=1, max_size=12), min_size=1, max_size=6))
def test_scores_follow_the_definition(references):
    def by_definition(given):
        if len(given) < 4:
            return float("x" in given)
        others = [given[:i] + given[i + 1 :] for i in range(len(given))]
        return np.mean([min(1, rest.count("x") / 3) for rest in others])

    scores = question_scores(split_of(references), ["x"] * len(references), "2021")
    assert scores == pytest.approx([by_definition(given) for given in references])
    for given_answers, score in zip(references, scores, strict=True):
        if matches := given_answers.count("x"):
            assert soft_score(np.array(matches), np.array(len(given_answers))) == pytest.approx(
                score
            )


@pytest.fixture
def two_questions():
    Path("val.csv").write_text("question_id,image,question,answer\n1,a,q,2\n9007199254740993,a,r,b")


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1], "1 missing"), ([1, 9007199254740993, 5], "1 not in the split"), ([1, 1], "twice")],
)
def test_results_must_answer_exactly_the_split(two_questions, ids, message):
    Path("r.json").write_text(json.dumps([{"question_id": i, "answer": "x"} for i in ids]))
    assert message in refused("eval", "--results", "r.json")


def test_scoring_from_python_and_without_torch(two_questions):
    assert pipeline.score({1: 2, "9007199254740993": "c"})["overall"] == 50
    records = [{"question_id": i, "answer": "b"} for i in (1, 9007199254740993)]
    Path("r.json").write_text(json.dumps(records))
    code = (
        "import sys; from pipeline.cli.group import main\n"
        "for args in (['--help'], ['train', '--help'], ['eval', '--results', 'r.json']):\n"
        "    main(args, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "50.00" in done.stdout


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [("2.0", "2", 100), ("-3", "-3.00", 100), ("2.10", "2.1", 0), ("007", "7", 0), ("20", "2", 0)],
)
def test_a_whole_number_is_itself_however_it_was_stored(reference, answer, expected):
    assert summarize(split_of([[reference]]), [answer])["overall"] == expected


@pytest.mark.parametrize(
    ("in_train", "rule", "name", "overall"),
    [
        ("wxyz", None, "exact", 100),
        ("wxyz", "consensus", "consensus", 25),
        ("wwyz", None, "consensus", 25),
        ("wwyz", "exact", "exact", 100),
    ],
)
def test_votes_or_alternatives_is_decided_for_the_data_set(in_train, rule, name, overall):
    def rows(answers):
        return [{"image": "a", "question": "q", "answers": list(answers)}]

    data = {"train": rows(in_train), "val": rows(["Co", "CO", "c o", "x"])}
    scores = pipeline.score({1: "x"}, data, rule=rule)
    assert (scores["rule"], scores["overall"]) == (name, overall)
