import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.errors import PipelineError
from pipeline.questions.cells import parse_choices
from pipeline.questions.choices import EARLIER
from pipeline.questions.discovery import find_data
from pipeline.runs.folder import Run
from pipeline.system.hashes import json_hash
from tests.support.project import COLORS, SMALL, ok, refused

WORDS = ["red", "green", "blue", "yellow"]
# How a choice's place may be spelt, and what --answer-keys calls that.
SPELLINGS = [
    ("text", lambda at, row: row[at]),
    ("text", lambda at, row: f" {row[at].upper()}"),
    ("text", lambda at, row: f"{'ABCD'[at]}. {row[at]}"),
    ("text", lambda at, row: f"{row[at].title()}."),
    ("text", lambda at, row: f"The correct answer is ({'ABCD'[at]}) {row[at]}."),
    ("text", lambda at, row: f"{'ABCD'[at]} - {row[at]}"),
    ("letters", lambda at, row: f"The answer is \\boxed{{{'ABCD'[at]}}}."),
    ("letters", lambda at, row: f"<answer>{'ABCD'[at]}</answer>"),
    ("letters", lambda at, row: "ABCD"[at]),
    ("letters", lambda at, row: f"({'abcd'[at]})"),
    ("letters", lambda at, row: f"Option {'ＡＢＣＤ'[at]}."),
    ("from-0", lambda at, row: at),
    ("from-0", lambda at, row: f"{at}.0"),
    ("from-1", lambda at, row: at + 1),
    ("from-1", lambda at, row: f"{at + 1})"),
]
LAYOUTS = [
    lambda row: {"choices": row},
    lambda row: {"candidates": "; ".join(row)},
    lambda row: {"choices": " ".join(f"({k}) {c}" for k, c in zip("ABCD", row, strict=True))},
    lambda row: {"choices": [f"{k}．{c}" for k, c in zip("ＡＢＣＤ", row, strict=True)]},
    lambda row: {"choices": [f"Option {k} - {c}" for k, c in zip("ABCD", row, strict=True)]},
    lambda row: {f"answer_{k}": c for k, c in zip("abcd", row, strict=True)},
    lambda row: {"options": repr(row)},
    lambda row: {"options": dict(zip("ABCD", row, strict=True))},
    lambda row: {"choices": "\n".join(f"({k}) {c}" for k, c in zip("abcd", row, strict=True))},
    lambda row: dict(zip("ABCD", row, strict=True)),
    lambda row: {f"Choice {k}": f" {k}:{c} " for k, c in zip("ABCD", row, strict=True)},
    lambda row: {f"option_{n}": c for n, c in enumerate(row, 1)},
]


def write(name, answers, choices=WORDS):
    rows = ({"image": "a", "question": "q", "choices": choices, "answer": a} for a in answers)
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def answers(split="val", **options):
    return [given[0] for given in find_data(**options).read(split).table["answers"].to_pylist()]


def score(given, **options):
    return pipeline.score(dict(enumerate(given, 1)), **options)["overall"]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.permutations(WORDS), *[st.integers(0, 3)] * 2), min_size=1, max_size=6),
    st.sampled_from(LAYOUTS),
    st.sampled_from(SPELLINGS),
    st.sampled_from(SPELLINGS),
)
def test_no_spelling_or_numbering_of_keys_changes_a_score(rows, layout, in_table, in_results):
    records = [
        {"image": "a", "question": "q", "answer": in_table[1](right, row)} | layout(row)
        for row, right, _ in rows
    ]
    results = [in_results[1](guess, row) for row, _, guess in rows]
    expected = pytest.approx(100 * sum(r == g for _, r, g in rows) / len(rows), abs=0.01)
    counts = {reading for reading, _ in (in_table, in_results) if "from" in reading}
    if len(counts) == 2:  # results are numbered as their data set is
        results = [in_table[1](guess, row) for row, _, guess in rows]
    for keys in (None, in_table[0]):
        try:
            assert score(results, data=records, answer_keys=keys) == expected
        except PipelineError as error:
            # Only where nothing tells one count from the other.
            if "more than one way" in str(error):
                assert keys is None and all(str(r["answer"])[0] in "123" for r in records)
            else:
                assert "from 0 or from 1" in str(error) and "from" not in in_table[0]
                assert all(str(result)[0] in "123" for result in results)


def test_an_answer_that_is_no_choice_stops_with_its_rows_and_the_advice_works():
    write("val.jsonl", ["A", "B", "purple", "C", "F"])
    message = refused("data")
    assert re.findall(r"row (\d): '(\w+)'", message) == [("3", "purple"), ("5", "F")]
    assert "--columns choices=" in message
    assert answers(columns="choices=")[2] == "purple"


def test_splits_that_count_differently_are_refused():
    write("train.jsonl", [1, 4])
    write("val.jsonl", [0, 1])
    assert "Every answer must be one of" in refused("data")


def test_a_wrong_option_is_refused_with_the_right_one():
    write("val.jsonl", [0, 1])
    assert "fit --answer-keys from-0" in refused("data", "--answer-keys", "from-1")


def test_a_file_that_spells_its_answers_out_needs_no_keys():
    write("train.jsonl", ["B"])
    write("val.jsonl", ["blue"])
    assert (answers("train"), answers()) == (["green"], ["blue"])


@pytest.mark.parametrize("placeholder", ["?", -1, "hidden"])
def test_a_placeholder_hides_a_splits_answers(placeholder):
    write("val.jsonl", [1, 4])
    write("test.jsonl", [placeholder] * 3)
    assert (find_data().read("test").answered, answers()) == (False, ["red", "yellow"])


@pytest.mark.parametrize(
    "choices", [["1.5", "2.5"], ["1:30", "2:30"], ["1 - 2", "2 - 3"], ["E. coli", "S. aureus"]]
)
def test_what_only_looks_like_a_label_stays(choices):
    assert parse_choices(choices) == choices


@pytest.mark.parametrize(
    ("cell", "choices"),
    [
        ("A. red, dull B. vitamin D. C. blue", ["red, dull", "vitamin D.", "blue"]),
        ("1,000|2,000", ["1,000", "2,000"]),
        ("a;b, c", ["a;b", "c"]),
        ("nan", []),
    ],
)
def test_choices_that_share_a_cell(cell, choices):
    assert parse_choices(cell) == choices


@pytest.mark.parametrize("letters", ["AB", "ABCDEFGHIJ"])
def test_any_number_of_lettered_columns_are_choices(letters):
    columns = {letter: f"word {letter}" for letter in letters}
    row = {"image": "a", "question": "q", "answer": letters[-1]} | columns
    Path("val.jsonl").write_text(json.dumps(row))
    assert answers() == [f"word {letters[-1]}"]
    assert answers(remembered=EARLIER) == [letters[-1]]


@pytest.mark.parametrize("form", ["records", "file"])
def test_references_beside_predictions_are_not_scored_as_predictions(form):
    def scored(*fields):
        cells = {name: "red" if name == "answer" else "blue" for name in fields}
        Path("r.jsonl").write_text(json.dumps(record := {"question_id": 1} | cells))
        return pipeline.score("r.jsonl" if form == "file" else [record], "val.jsonl")["overall"]

    write("val.jsonl", ["A"])
    assert (scored("answer"), scored("answer", "pred"), scored("text")) == (100, 0, 0)
    with pytest.raises(PipelineError, match="Rename the one to be scored to 'prediction'"):
        scored("answer", "response")
    assert scored("answer", "response", "prediction") == 0


def test_results_may_mix_letters_text_and_nonsense(capsys):
    write("val.jsonl", list("ABCD"))
    assert score(["a", "Green", "I cannot tell", "The answer is (D)."]) == 75
    assert "1 answers are none of their choices" in capsys.readouterr().err


def test_inches_are_no_keys():
    write("val.jsonl", ['1"', '2"'], ['2"', '1"'])
    assert (answers(), score(["'B'", '"A".'])) == (['1"', '2"'], 100)


def test_a_wrong_count_is_not_taken_for_a_key():
    write("val.jsonl", [0, 1, 1], ["5", "6", "7"])
    assert score([5, 6, 1]) == 66.67


def test_results_that_count_otherwise_than_their_data_are_refused():
    write("val.jsonl", [0, 3])
    with pytest.raises(PipelineError, match=r"numbered from-0(.|\n)*question 2: '4'"):
        score([1, 4])


@pytest.fixture
def numbered(project):
    """Every answer is the middle one of three choices, so both counts fit."""
    for split in ("train", "val", "test"):
        with Path(f"{split}.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["answer"] in COLORS]
        with Path(f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("image", "question", "choices", "answer")]
                + [(r["image"], r["question"], f"grey,{r['answer']},pink", 2) for r in rows]
            )


def test_a_run_remembers_its_keys(numbered):
    train = ("train", *SMALL, "--epochs", 2)
    assert "--answer-keys from-1" in refused(*train)
    ok(*train, "--answer-keys", "from-1")
    assert Run(Path("runs/default")).manifest.answer_keys == "from-1"
    assert len(ok(*train)["epochs"]) == 2
    assert "with this --answer-keys" in refused(*train, "--answer-keys", "from-0")
    Path("test.csv").rename("new.csv")
    assert ok("eval")["overall"] == ok("eval", "--data", "new.csv")["overall"] == 100
    Path("r.json").write_text(json.dumps([{"question_id": n, "answer": 2} for n in range(1, 13)]))
    assert ok("eval", "--results", "r.json", "--run", "runs/default")["overall"] == 100
    assert ok("eval", "--results", "r.json")["overall"] == 100


def test_a_run_of_format_3_keeps_the_reading_that_it_was_trained_with(numbered):
    """That release counted a list from 0 wherever it could."""
    train = ("train", *SMALL, "--epochs")
    ok(*train, 1, "--answer-keys", "from-0")
    described = json.loads((file := Path("runs/default/run.json")).read_text()) | {"format": 3}
    for key in ("checksum", "answer_keys", "training_hash"):
        del described[key]
    file.write_text(json.dumps(described | {"checksum": json_hash(described)}))
    assert ok("eval")["overall"] == 100
    assert len(ok(*train, 2)["epochs"]) == 2
    assert Run(Path("runs/default")).manifest.answer_keys == EARLIER
    Path("test.csv").rename("new.csv")
    assert "--answer-keys" in refused("eval", "--data", "new.csv")
