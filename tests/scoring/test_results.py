import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.scoring.results import is_results, read_results, write_results

NAMES = ["r.json", "r.jsonl", "r.csv", "r.json.gz"]
answer = st.sampled_from(["=1+1", "'=x", "-5", "-x", "'a", "None", ""]) | st.text(
    'a,;"\né猫', max_size=5
)


def table(rows, header=("image", "question", "answer")):
    with Path("val.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return find_data("val.csv").choose()


@given(st.lists(answer, min_size=1, max_size=4), st.sampled_from(NAMES), st.booleans())
def test_results_are_read_back_in_every_format(answers, name, with_ids):
    header = ("id" if with_ids else "note", "image", "question")
    split = table([(f"-q{n}", "@a", "=q?") for n in range(len(answers))], header)
    write_results(Path(name), split, answers)
    assert read_results(Path(name), split) == answers
    assert is_results(Path(name))
    assert not is_results(Path("val.csv"))


@given(st.permutations(range(5)), st.sampled_from(NAMES))
def test_sorting_a_table_without_ids_changes_no_score(order, name):
    rows = [
        ("a", "q", "x", "x,y"),
        ("a", "q", "z", "x,z"),
        ("b", "q", "y", ""),
        ("b", "q", "y", ""),
        ("a", "r", "w", ""),
    ]
    header = ("image", "question", "answer", "choices")
    write_results(Path(name), table(rows, header), [row[2] for row in rows])
    table([rows[at] for at in order], header)
    assert pipeline.score(name, "val.csv")["overall"] == 100


def test_results_of_other_questions_are_refused():
    write_results(Path("r.json"), table([("a", "q", "x")]), ["x"])
    with pytest.raises(PipelineError, match=r"1 missing \(b: q\)"):
        read_results(Path("r.json"), table([("b", "q", "x")]))


def test_a_spreadsheet_runs_no_answer():
    write_results(Path("r.csv"), table([("a", "q", "x"), ("a", "r", "x")]), ["=1+1", "-5"])
    with Path("r.csv").open(encoding="utf-8-sig") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == ["'=1+1", "-5"]


def test_an_unknown_extension_is_refused():
    with pytest.raises(PipelineError, match=r"\.jsonl"):
        write_results(Path("r.xlsx"), table([("a", "q", "x")]), ["x"])


def test_rows_without_an_answer_may_be_answered_or_not():
    table([("a", "q", ""), ("a", "r", "x")])
    assert pipeline.score({2: "x"})["overall"] == pipeline.score({1: "y", 2: "x"})["overall"] == 100


@pytest.mark.parametrize("name", ["p.csv", "p.json"])
def test_predictions_are_scored_and_not_the_answers_beside_them(name):
    table([("a", "q", "x"), ("b", "q", "y")])
    rows = [
        ["image", "question", "answer", "prediction"],
        ["b", "q", "y", "x"],
        ["a", "q", "x", "x"],
    ]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    Path(name).write_text(json.dumps(records) if "json" in name else "\n".join(map(",".join, rows)))
    assert pipeline.score(name, "val.csv")["overall"] == 50


def test_questions_that_our_models_cannot_take_are_scored_only_if_answered():
    table([("a", "q", "x"), ("a", "w " * 101, "x"), ("", "q", "x"), ("", "r", "x")])
    counts = ("overall", "questions", "too_long", "no_picture")
    ours, theirs = pipeline.score({1: "x", 2: ""}), pipeline.score({1: "x", 2: "x", 3: "y", 4: "y"})
    assert [ours[key] for key in counts] == [100, 1, 1, 2]
    assert [theirs[key] for key in counts] == [50, 4, 0, 0]
    with pytest.raises(PipelineError, match=r"1 missing \(4\)"):
        pipeline.score({1: "x", 3: "x"})


def test_a_results_files_names_may_be_in_any_letter_case():
    table([("a", "q", "x")])
    Path("r.csv").write_text("Question ID;ANSWER\n1;x")
    assert pipeline.score("r.csv")["overall"] == 100
