import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import PipelineError
from pipeline.questions.cells import parse_choices
from pipeline.questions.discovery import find_data
from pipeline.questions.rows import Rows
from tests.questions.test_layouts import A, B, said, without
from tests.questions.test_tables import HEADER, column, read


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (
            "Foto;Frage;Antwort;Raum;answer\na;Was;x;7.0;no",
            "image=foto, question=Frage,answer=Antwort,group=Raum",
        ),
        ("x,7,Was,a", {"image": 4, "question": 3, "answer": 1, "group": 2}),
        ("image,room,question,answer\na,7,Was,x", "image=1,question=3,group=2"),
    ],
)
def test_columns_maps_any_fields(content, columns):
    Path("val.csv").write_text(content)
    data = find_data(columns=columns)
    for table in (data.choose().table, find_data(data.given, columns=data.columns).choose().table):
        assert (said(table), column(table, "group")) == ([("a", "Was", "x")], ["7"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("group=ward", "no such field.* image, question, answer"),
        ("answer=reply", "no such field"),
        ("question=frage", r"question \(frage\)"),
        ("imge=a", "Did you mean 'image'"),
        ("image", "Write image=A"),
    ],
)
def test_a_wrong_mapping_is_refused(columns, message):
    Path("val.csv").write_text(f"{HEADER}a,q,x")
    with pytest.raises(PipelineError, match=message):
        find_data(columns=columns).choose()


@pytest.mark.parametrize(
    ("more", "answers", "choices"),
    [
        ({"answer": "x", "answer_2": "y"}, ["x", "y"], []),
        ({"answer": "x", "answer_1": "y", "answer_2": "z"}, ["x", "y", "z"], []),
        ({"answer": "x", "answer_1": "x", "answer_2": "x", "answer_3": "y"}, ["x", "x", "y"], []),
        ({"answer": 2, "answer1": "x", "answer2": "y"}, ["y"], ["x", "y"]),
        ({"answer": 0, "choices": ["x", "y"]}, ["x"], ["x", "y"]),
        ({"answer": 7, "choices": [7, 8]}, ["7"], ["7", "8"]),
        ({"answer": "C", "A": "x", "B": None, "C": "z"}, ["z"], ["x", "z"]),
        ({"answer": "B", "options": {"A": "x", "B": "y"}}, ["y"], ["x", "y"]),
        ({"answer": "Y", "choices": "x, y"}, ["Y"], ["x", "y"]),
        ({"direct_answers": "['z']", "choices": ["x", "y"], "correct_choice_idx": 0}, ["z"], []),
        ({"answers": "[{'answer': 'x', 'answer_id': 1}]"}, ["x"], []),
        ({"answers": "", "choices": ""}, [], []),
        ({"answer": "{x}"}, ["{x}"], []),
        ({"answer": "[0, 1]"}, ["[0, 1]"], []),
    ],
)
def test_answers_and_choices(more, answers, choices):
    (row,) = read(json.dumps([without(A, "answer") | more]), "val.json").to_pylist()
    assert (row["answers"], row["choices"]) == (answers, choices)


def test_a_test_files_choices_are_not_its_answers():
    Path("train.csv").write_text("image,question,answer1,answer2,answer\na,q,x,y,y")
    Path("test.csv").write_text("image,question,answer1,answer2\nb,q,x,y")
    test = find_data().read("test")
    assert (test.answered, column(test.table, "choices")) == (False, [["x", "y"]])


@pytest.mark.parametrize("cell", ['a, "b, c"', '["a", "b, c"]', "['a' 'b, c']", ["a", " b, c", ""]])
def test_ways_to_write_choices(cell):
    assert parse_choices(cell) == ["a", "b, c"]


def test_last_rows_without_answers_are_left_out(capsys):
    Path("val.csv").write_text(f"{HEADER}a,q,x\nb,Which?,\nc,r")
    split = find_data().choose()
    assert (len(split), split.omissions["blank"], split.answered) == (1, 2, True)
    assert "left out 2 of 3" in (note := capsys.readouterr().err)
    assert "Which?" in note


def test_rows_keep_the_users_cells_and_mark_bad_ones():
    lines = [
        "Notes,image,Question,Notes,choices",
        ' =1,a,q,007,"x,y"',
        ",b,?,,",
        ",,q,,",
        ",c,q,,,7",
        ',d,"q"x,,,,7',
        ",e,q",
    ]
    Path("new.csv").write_text("\n".join(lines))
    rows = Rows(Path("new.csv"))
    first, *others = rows
    assert (len(rows), list(first.cells)) == (6, rows.names)
    assert list(first.cells.values()) == ["=1", "a", "q", "007", "x,y"]
    assert (first.image, first.question, first.choices, first.error) == ("a", "q", ["x", "y"], None)
    assert [bool(row.error) for row in others] == [True] * 4 + [False]


def test_rows_of_json_lines_have_every_column_and_their_own_types():
    Path("new.jsonl").write_text(
        "\n".join([json.dumps(A), "{broken", json.dumps(B | {"age": 2.5})])
    )
    rows = list(Rows(Path("new.jsonl")))
    assert [row.cells["age"] for row in rows] == [None, None, 2.5]
    assert [bool(row.error) for row in rows] == [False, True, False]


def test_embedded_pictures_are_named_by_content():
    contents = [bytes([n % 7]) * 9 for n in range(1100)]
    pictures = [{"bytes": content, "path": "x.png"} for content in contents]
    table = pa.table({"mask": contents, "image": pictures, "question": ["q"] * 1100})
    pq.write_table(table, "val.parquet", row_group_size=333)
    keys = [f"content:{hashlib.sha256(content).hexdigest()[:32]}" for content in contents]
    assert column(find_data().choose().table, "image") == keys
    rows = list(Rows(Path("val.parquet")))
    assert [row.image for row in rows] == keys
    assert rows[0].cells == {"mask": None, "image": "x.png", "question": "q"}
