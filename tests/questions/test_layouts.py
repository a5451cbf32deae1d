import gzip
import json
from pathlib import Path

import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.questions.formats import files
from pipeline.questions.rows import Rows
from tests.questions.test_tables import HEADER, column, read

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
        ("val.txt", "Round 2||\na.png|Is it red?|yes\nb.png|How many?|2"),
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
    assert "left out 2 of 4 questions of 'val' that have no picture" in capsys.readouterr().err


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
        find_data().choose()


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
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(PipelineError, match="more than 1 MB"):
        read(packed, name)


names = st.sampled_from(
    ["image", "question", "answer", "answers", "id", "choices", "split", "data", "answer1", "from"]
)
values = st.recursive(
    st.sampled_from([None, "", 1, 2.5, True, "a.png", "Is it?", "human", "[", "['a']", "train"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


@given(values | st.lists(st.dictionaries(names, values, max_size=3).map(A.__or__), max_size=3))
def test_any_document_gives_a_table_or_a_message(document):
    try:
        assert len(read(json.dumps(document), "val.json"))
    except PipelineError as error:
        assert "val" in str(error) or "No question files" in str(error)


def chat(*parts):
    said = [*parts, {"type": "text", "text": A["question"]}]
    return [{"role": "user", "content": said}, {"role": "assistant", "content": A["answer"]}]


PROMPT = [{"role": "user", "content": f"<|image_1|>\n{A['question']}"}]
REPLY = [{"role": "assistant", "content": [{"type": "text", "text": "yes"}]}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat({"type": "image", "url": "a.png"})},
        {"messages": chat({"type": "image", "path": "a.png", "text": None})},
        {"messages": chat({"type": "input_image", "image_url": "a.png"})},
        {"messages": chat({"type": "image", "source": {"type": "url", "url": "a.png"}})},
        {"messages": [{"role": "user", "content": [{"image": "a.png"}]}, *chat()]},
        {"messages": [PROMPT[0] | {"images": ["a.png"]}, *REPLY]},
        {"conversations": chat({"text": "Picture 1: <img>a.png</img>\n"})},
        {"image": "a.png", "prompt": PROMPT, "completion": REPLY},
        {"image": "a.png", "prompt": PROMPT, "answer": "yes"},
        {"image": "a.png", "prompt": A["question"], "completion": REPLY},
        A | {"image": "['a.png', 'a.png']"},
        without(A, "image") | {"image_1": "a.png", "image_2": None},
    ],
)
def test_the_shapes_that_trainers_share(record):
    assert said(read(json.dumps(record), "val.jsonl")) == [tuple(A.values())]


@pytest.mark.parametrize(
    "record",
    [
        A | {"image": ["a.png", "b.png"]},
        A | {"image": '["a.png", "b.png"]'},
        A | {"image_2": "b.png"},
        {"messages": chat({"image": "a.png"}, {"type": "image_url", "image_url": "b.png"})},
        {"messages": chat({"image": "a.png"}) + chat({"image": "b.png"})},
    ],
)
def test_several_pictures_are_never_cut_to_one(record):
    with pytest.raises(PipelineError, match="row 1: the question has 2 pictures"):
        read(json.dumps(record), "val.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.xml", '<?xml version="1.0"?>\n<set><question image="a">Is it?</question></set>'),
        ("val.txt", "<set>\n<question>Is it?</question></set>"),
        ("val.jsonl", json.dumps({"messages": chat()})),
    ],
)
def test_a_layout_that_is_not_read_points_to_python(name, content):
    with pytest.raises(PipelineError, match=r"is not read.* data="):
        read(content, name)


@pytest.mark.parametrize("separator", "|\t")
@pytest.mark.parametrize(
    "answers", [['"a" b', "c"], ['"open', "c", "d"], ['"open', "c", 'size 5"'], ["c", '"open']]
)
def test_a_quote_that_cannot_be_csvs_is_text(separator, answers):
    content = "".join(f"a{separator}Is it?{separator}{answer}\n" for answer in answers)
    assert column(read(content, "val.txt"), "answers") == [[answer] for answer in answers]


@pytest.mark.parametrize("name", ["new.json", "new.jsonl"])
def test_half_an_emoji_is_one_rows_fault(name):
    records = [A | {"note": "\ud83d"}, A | {"question": "Is it \ud83d?"}]
    content = json.dumps(records) if name == "new.json" else "\n".join(map(json.dumps, records))
    Path(name).write_text(content)
    assert [bool(row.error) for row in Rows(Path(name))] == [False, True]
    with pytest.raises(PipelineError, match="half a character"):
        find_data(name).choose()


@pytest.mark.parametrize("name", ["new.json", "new.jsonl"])
def test_a_whole_emoji_beside_a_nan_changes_no_other_cell(name):
    record = A | {"note": "😀", "weight": 2.5, "age": float("nan")}
    Path(name).write_text(json.dumps([record] if name == "new.json" else record))
    assert [row.cells for row in Rows(Path(name))] == [record | {"age": None}]


@pytest.mark.parametrize(
    ("order", "positions"),
    [
        ("{a}|{q}|{i}", "image=3,question=2,answer=1"),
        ("{a}|{i}|{q}", "image=2,question=3,answer=1"),
        ("{q}|{i}|{a}", "image=2,question=1,answer=3"),
        ("{i}.png|{a}|{q}", "image=1,question=3,answer=2"),
    ],
)
def test_without_a_header_an_order_in_doubt_is_asked_for(order, positions):
    lines = (order.format(i=f"p{n}", q="What is it?", a="red") for n in range(3))
    Path("val.txt").write_text("\n".join(lines))
    with pytest.raises(PipelineError, match="by positions"):
        find_data("val.txt").choose()
    image, *rest = said(find_data("val.txt", columns=positions).choose().table)[0]
    assert (image[:2], rest) == ("p0", ["What is it?", "red"])


@pytest.mark.parametrize("shape", ["messages", "completion"])
def test_a_reply_in_several_parts_is_one_answer(shape):
    parts = [{"type": "thinking", "thinking": "hm"}, {"text": "dark"}, {"text": "red"}]
    asked = {"role": "user", "content": "<|vision_start|><|image_pad|><|vision_end|>Which?"}
    reply = {"role": "assistant", "content": parts}
    chat = {"prompt": [asked], shape: [reply]} if shape == "completion" else {shape: [asked, reply]}
    Path("val.jsonl").write_text(json.dumps({"image": "a"} | chat))
    assert said(find_data().choose().table) == [("a", "Which?", "dark red")]


def test_beside_an_input_an_instruction_may_not_be_the_question():
    Path("val.csv").write_text("image,instruction,input,answer\na,Be brief.,Which?,red")
    with pytest.raises(PipelineError, match="question=input"):
        find_data()
    assert said(find_data(columns="question=input").choose().table) == [("a", "Which?", "red")]
