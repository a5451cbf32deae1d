import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data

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
        (f"Title\n{HEADER}a,q,x\n\na, ?,x", "val.csv, row 5: the question '.' has no words"),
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
