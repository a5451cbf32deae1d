import csv
import gzip
import hashlib
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions import sources
from pipeline.questions.cells import parse_choices
from pipeline.questions.discovery import find_data
from pipeline.questions.rows import Rows

HEADER = "image,question,answer\n"


def read(content, name="val.csv", split="val"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_data(Path(name)).read(split).table


def column(table, name):
    return table[name].to_pylist()


cell = st.text("ab7 ,;\t\"'|\né猫", min_size=1, max_size=8).map(lambda text: f"x{text}x")
answer = st.sampled_from(["None", "NA", "007", "TRUE", "null", "1.50", "=1+1"]) | cell


@given(
    rows=st.lists(st.tuples(cell, cell, answer), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    order=st.permutations(range(4)),
    image=st.sampled_from(["image", " Image ID", "image_name", "FILE_NAME "]),
    above=st.sampled_from([[], [["Questions, 2024; final"], []], [["sep=;"]]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_spreadsheets_export_reads_as_a_clean_file(
    rows, separator, ending, order, image, above, encoding
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending)
    writer.writerows(above)
    for row in [(image, "Question", " ANSWER"), *rows]:
        writer.writerows([[(*row, "notes")[i] for i in order], [""] * 4, []])
    table = read(text.getvalue().encode(encoding))
    assert table.select(["id", "image", "question", "answers"]).to_pylist() == [
        {"id": str(number), "image": i, "question": q, "answers": [a]}
        for number, (i, q, a) in enumerate(rows, 1)
    ]


@given(st.lists(st.lists(cell | st.just("it's"), min_size=1, max_size=3), min_size=1, max_size=3))
def test_lists_of_answers_survive_every_format(lists):
    records = [{"image": "a", "question": "q", "answers": answers} for answers in lists]
    pq.write_table(pa.Table.from_pylist(records), "val.parquet")
    tables = [
        find_data(Path("val.parquet")).read("val").table,
        read("\n".join(map(json.dumps, records)), "val.jsonl"),
        read(json.dumps(records), "val.json"),
    ]
    for printed in (json.dumps, repr):
        text = io.StringIO()
        csv.writer(text).writerows([records[0], *(("a", "q", printed(x)) for x in lists)])
        tables.append(read(text.getvalue()))
    assert [column(table, "answers") for table in tables] == [lists] * 5


@given(st.binary(max_size=60), st.sampled_from(["csv", "json", "jsonl", "parquet"]), st.booleans())
def test_any_bytes_give_a_table_or_a_message(content, extension, with_header):
    try:
        assert len(read(HEADER.encode() * with_header + content, f"val.{extension}"))
    except PipelineError as error:
        assert "val" in str(error) or "No question files" in str(error)


def test_numbers_are_text():
    lines = [
        f'{{"image_id": 42.0, "question": "q", "answer": {a}}}' for a in ("2", "2.50", "true", "0")
    ]
    table = read("\n".join(lines), "val.jsonl")
    assert column(table, "answers") == [["2"], ["2.50"], ["true"], ["0"]]
    assert column(table, "image") == ["42"] * 4
    pq.write_table(pa.table({"image": [7.0], "question": ["q"], "answer": [2.0]}), "val.parquet")
    row = find_data(Path("val.parquet")).read("val").table.to_pylist()[0]
    assert (row["image"], row["answers"]) == ("7", ["2"])


def test_numbered_answer_columns():
    assert column(read("image,question,answer_1,Answer 2\na,q,x,y"), "answers") == [["x", "y"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"Title\n{HEADER}a,q,x\n\na, ?,x", "val.csv, row 5: the question is empty"),
        (f"{HEADER}a,{'w ' * 101},x", "row 2: the question has 101 words; the limit is 100"),
        (f"{HEADER}a,{'w' * 1001},x", "row 2: .* the limit is 1,000"),
        ("id,image,question\n7,a,q\n7,a,r", "row 3: the id 7 is repeated from val.csv, row 2"),
        (f"{HEADER}a,q,x\na,café,x".encode("cp1252"), "row 3: the text is not UTF-8"),
        (HEADER.encode("utf-16"), "row 1: the text is not UTF-8"),
        (f"{HEADER},q,x", "row 2: the image is empty"),
        (f"{HEADER}a,red, or blue,x", "row 2: 4 cells"),
        (f'{HEADER}a,q,x\na,"open,x\na,q,x', "row 3: .*quote"),
        ("foto,frage\na,q", "needs a column.* foto, frage.* --columns image="),
        ("image,question,answer,Answer\na,q,x,y", "two columns"),
        (HEADER, "no questions"),
    ],
)
def test_a_bad_table_is_named_with_its_row(content, message):
    with pytest.raises(PipelineError, match=message):
        read(content)


def test_a_split_column_is_honoured():
    content = "image,question,answer,split\na,q,x,Train\nb,q,y,validation\nc,q,,test"
    images = [column(read(content, "all.csv", s), "image") for s in ("train", "val", "test")]
    assert images == [["a"], ["b"], ["c"]]


A = {"image": "a.png", "question": "Is it red?", "answer": "yes"}
B = {"image": "b.png", "question": "How many?", "answer": "2"}


def without(record, *names):
    return {name: cell for name, cell in record.items() if name not in names}


def turns(record):
    return [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "image"}, {"type": "text", "text": record["question"]}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": record["answer"]}]},
    ]


def said(table):
    return [(r["image"], r["question"], *r["answers"]) for r in table.to_pylist()]


DOCUMENTS = {
    "keyed by id": {"7": A, "8": B},
    "keyed by picture": {r["image"]: without(r, "image") for r in (A, B)},
    "a list for each picture": {r["image"]: [without(r, "image")] for r in (A, B)},
    "beside other lists": {"images": [{"id": 1}], "tags": ["x"], "questions": [A, B]},
    "two levels down": {"version": 1, "set": {"items": [A, B]}},
    "under split names": {"train": [B], "validation": [A, B]},
    "nested": [{"image": r["image"], "qa_pairs": [without(r, "image")]} for r in (A, B)],
    "in an object": [{"id": n, "data": r} for n, r in enumerate((A, B))],
    "chat": [{"images": [r["image"]], "messages": turns(r)} for r in (A, B)],
    "by column": {name: [A[name], B[name]] for name in A},
    "by column and row": {name: {"0": A[name], "1": B[name]} for name in A},
    "lists under a header": [list(A), list(A.values()), list(B.values())],
    "lists under a key": {"data": [list(A.values()), list(B.values())]},
    "NaN elsewhere": [A | {"age": float("nan"), "note": 'NaN "x"'}, B | {"age": float("-inf")}],
    "two lists": {
        "questions": [without(r, "answer") | {"question_id": n} for n, r in enumerate((A, B))],
        "annotations": [{"question_id": 1, "answer": 2}, {"question_id": 0, "answer": "yes"}],
    },
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("layout", DOCUMENTS)
def test_the_records_are_found_in_a_document(layout, indent):
    table = read(json.dumps(DOCUMENTS[layout], indent=indent), "val.json")
    assert said(table) == [tuple(A.values()), tuple(B.values())]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, f"{json.dumps(A)}\r\n\n{json.dumps(B)}") for name in ("val.json", "val.txt")),
        ("val.tsv", "a.png\tIs it red?\tyes\nb.png\tHow many?\t2"),
        ("val.txt", "Round 2\n\na.png|Is it red?|yes|\nb.png|How many?|2|"),
        ("val.csv", "1,Is it red?,a.png,yes\n2,How many?,b.png,2"),
        ("val.txt", "a.png|colour|Is it red?|yes\nb.png|count, total|How many?|2\n"),
        ("val.csv", f"notes,{HEADER}{'x' * 200_000},a.png,Is it red?,yes\n,b.png,How many?,2"),
        ("val.csv", "image,text,label\na.png,Is it red?,yes\nb.png,How many?,2"),
    ],
    ids=lambda value: value[:12],
)
def test_the_records_are_found_in_lines(name, content):
    assert said(read(content, name)) == [tuple(A.values()), tuple(B.values())]


def test_a_conversation_has_several_questions_and_may_have_no_picture(capsys):
    talk = [
        {"from": who, "value": v}
        for r in (A, B)
        for who, v in (("human", r["question"] + "\n<image>"), ("gpt", r["answer"]))
    ]
    records = [{"id": 5, "conversations": talk}, {"id": 6, "image": "a.png", "conversations": talk}]
    table = read(json.dumps(records), "val.json")
    assert said(table) == [tuple(A.values()), ("a.png", "How many?", "2")]
    assert column(table, "id") == ["6-1", "6-2"]
    assert "left out 2 questions that have no picture" in capsys.readouterr().err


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
        ({"answer": 1, "choices": ["x", "y"]}, ["y"], ["x", "y"]),
        ({"answer": 1, "choices": [1, 2]}, ["1"], ["1", "2"]),
        ({"answer": "C", "A": "x", "B": None, "C": "z"}, ["z"], ["x", "z"]),
        ({"answer": "B", "options": {"A": "x", "B": "y"}}, ["y"], ["x", "y"]),
        ({"answer": "z", "choices": "x, y"}, ["z"], ["x", "y"]),
        ({"direct_answers": "['z']", "choices": ["x", "y"], "correct_choice_idx": 0}, ["z"], []),
        ({"answers": "[{'answer': 'x', 'answer_id': 1}]"}, ["x"], []),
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
    assert (len(split), split.blank, split.answered) == (1, 2, True)
    assert "left out 2 of 3" in (note := capsys.readouterr().err)
    assert "Which?" in note


def test_a_workbooks_sheets_titles_numbers_and_merged_cells():
    with xlsxwriter.Workbook("questions.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "Made in May")
        for name in ("Train", "Validation"):
            sheet = book.add_worksheet(name)
            for at, row in enumerate([["Title"], [], list(A), ["", "q", 2], ["", "r", 2.5]]):
                sheet.write_row(at, 0, row)
            sheet.merge_range(3, 0, 4, 0, 7)
    data = find_data()
    assert data.splits == ["train", "val"]
    assert said(data.read("val").table) == [("7", "q", "2"), ("7", "r", "2.5")]


def test_a_workbook_has_a_limit():
    with xlsxwriter.Workbook("val.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, A)
        sheet.write("XFD1048576", "stray")
    with pytest.raises(PipelineError, match="50,000,000 cells"):
        find_data()


@pytest.mark.parametrize("name", ["val.json", "val.jsonl", "val.csv"])
@pytest.mark.parametrize("depth", [900, 100_000])
def test_deep_nesting_is_refused(name, depth):
    nest = "[" * depth + "]" * depth
    record = f'{{"image": "a", "question": "q", "answers": {nest}}}'
    contents = {"val.json": f"[{record}]", "val.jsonl": f"{record}\n{record}"}
    for content in (contents.get(name, f"image,question,answers\na,q,{nest}"), nest):
        with pytest.raises(PipelineError, match=name):
            read(content, name)


@pytest.mark.parametrize("name", ["val.csv.gz", "val.json.gz"])
def test_a_gzip_has_a_limit(name, monkeypatch):
    content = f"{HEADER}a,q,x" if "csv" in name else json.dumps([A])
    packed = gzip.compress(content.encode() + b" " * 2_000_000)
    assert len(read(packed, name)) == 1
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(PipelineError, match="more than 1 MB"):
        read(packed, name)


def test_rows_keep_the_users_cells_and_mark_bad_ones():
    lines = [
        "Notes,image,Question,Notes,choices",
        ' =1,a,q,007,"x,y"',
        ",b,?,,",
        ",,q,,",
        ",c,q,,,7",
        ',d,"q"x,,',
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
