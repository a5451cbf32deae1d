import csv
import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.questions.matching import ImageMatcher
from pipeline.questions.tokens import tokenize
from pipeline.scoring.results import write_results
from pipeline.text.vocabulary import Vocabulary
from tests.support.project import ok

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
        (f"{HEADER}a,q,x\na,r,", "row 3: the answer is empty"),
        (f"{HEADER},q,x", "row 2: the image is empty"),
        (f"{HEADER}a,red, or blue,x", "row 2: 4 cells"),
        (f'{HEADER}a,q,x\na,"open,x\na,q,x', "row 3: .*quote"),
        ("picture,text\na,q", "needs a column"),
        ("image,question,answer,Answer\na,q,x,y", "two columns"),
        (HEADER, "no questions"),
    ],
)
def test_a_bad_table_is_named_with_its_row(content, message):
    with pytest.raises(PipelineError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["questions.csv", "train.csv"])
def test_a_table_without_val_is_split_by_image_whatever_its_order(name, capsys):
    rows = [f"{i % 30}.jpg,q{i},x\n" for i in range(90)]
    train, val = (
        set(column(read(HEADER + "".join(rows), name, s), "image")) for s in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (27, 3, set())
    assert set(column(read(HEADER + "".join(reversed(rows)), name), "image")) == val
    assert "split by image" in capsys.readouterr().err


def test_a_split_column_is_honoured():
    content = "image,question,answer,split\na,q,x,Train\nb,q,y,validation\nc,q,,test"
    images = [column(read(content, "all.csv", s), "image") for s in ("train", "val", "test")]
    assert images == [["a"], ["b"], ["c"]]


def write_vqa(prefix, split, ids, annotated=None):
    Path("vqa").mkdir(exist_ok=True)
    questions = [{"image_id": 42, "question": f"q{i}", "question_id": i} for i in ids]
    name = f"vqa/{prefix}OpenEnded_mscoco_{split}_questions.json"
    Path(name).write_text(json.dumps({"questions": questions}))
    if annotated:
        notes = [{"question_id": i, "answers": [{"answer": f"a{i}"}]} for i in annotated]
        file = Path(f"vqa/{prefix}mscoco_{split}_annotations.json")
        file.write_text(json.dumps({"annotations": notes}))
    return name


def test_official_files_of_either_version():
    big = 2**63 - 1
    v1 = write_vqa("", "val2014", [1, big], annotated=[big, 1])
    shutil.copy(v1, v1.replace("OpenEnded", "MultipleChoice"))
    write_vqa("", "test2015", [5, 6])
    write_vqa("", "test-dev2015", [5])
    data = find_data(None)
    rows = data.read("val").table.to_pylist()
    assert [(r["question"], r["answers"]) for r in rows] == [(f"q{i}", [f"a{i}"]) for i in (big, 1)]
    assert (len(data.read("test")), len(data.read("test-dev"))) == (2, 1)
    write_results(Path("out"), data.read("val"), ["x", "y"])
    assert json.loads(Path("out").read_text())[0] == {"question_id": big, "answer": "x"}
    v2 = write_vqa("v2_", "val2014", [1, 2], annotated=[1, 3])
    with pytest.raises(PipelineError, match=rf"(?s)2 data sets.*{v1}.*{v2}"):
        find_data(None)
    with pytest.raises(PipelineError, match="do not belong together"):
        find_data(Path(v2)).read("val")


@pytest.mark.parametrize(
    ("name", "split", "count", "keys", "rule"),
    [
        ("vizwiz_val.json", "val", 200, ["image", "answer"], "2021"),
        (
            "gqa_testdev_balanced_questions.json",
            "testdev",
            100,
            ["questionId", "prediction"],
            "exact",
        ),
    ],
)
def test_vizwiz_and_gqa_have_their_own_results(shared, name, split, count, keys, rule):
    shutil.copy(shared / "formats" / name, name)
    questions = find_data(None).read(split)
    commonest = [max(given, key=given.count) for given in column(questions.table, "answers")]
    write_results(Path("out.json"), questions, commonest)
    first = json.loads(Path("out.json").read_text())[0]
    assert list(first) == keys
    assert isinstance(first[keys[0]], str)
    scores = ok("eval", "--split", split, "--results", "out.json")
    assert (scores["questions"], scores["rule"]) == (count, rule)
    assert scores["overall"] > 85
    assert len(scores["perAnswerType"]) > 1


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("What’s in the MAN's hand?", "what 's in the man 's hand"),
        ("¿Qué hora es, 10:30 o 3.5", "qué hora es 10:30 o 3.5"),
        ("这是什么颜色？", "这 是 什 么 颜 色"),
        ("यह क्या है?", "यह क्या है"),
        ("ما هذا؟", "ما هذا"),
        ("Что это", "что это"),
        ("이것은 무엇입니까?", "이것은 무엇입니까"),
        ("これはＴＶですか", "こ れ は tv で す か"),
        ("นี่อะไร", "นี่ อ ะ ไ ร"),
    ],
)
def test_words_in_any_script(question, words):
    assert tokenize(question) == words.split()


@given(st.text(max_size=30))
def test_the_vocabulary_encodes_as_the_tokenizer_splits(text):
    question = f"is {text}"
    vocabulary = Vocabulary.of(pa.table({"question": [question], "answers": [["x"]]}), 1)
    assert [vocabulary.words[n] for n in vocabulary.encode([question])[0]] == tokenize(question)


NAMES = [
    "cats/1.jpg",
    "dogs/1.jpg",
    "dogs/Rex.v2.PNG",
    "val2014/COCO_val2014_000000000042.jpg",
    "cafe\u0301.jpg",
    "007.png",
    *(f"scene{n}/rgb.png" for n in range(20)),
]
MATCHER = ImageMatcher({name: (name, "/data/images") for name in NAMES})


@pytest.mark.parametrize(
    ("reference", "position"),
    [
        ("dogs/1.jpg", 1),
        ("./dogs\\1.JPG", 1),
        ("dogs/1", 1),
        ("images/cats/1.jpg", 0),
        ("C:\\photos\\cats\\1.jpg", 0),
        ("rex.v2.png", 2),
        ("Rex.v2", 2),
        ("42", 3),
        ("COCO_train2014_000000000042", 3),
        ("café", 4),
        ("/elsewhere/images/007.png", 5),
        ("7", 5),
        ("scene3/rgb", 9),
        ("cats/Rex.v2.PNG", None),
        ("birds/007.png", None),
        ("43", None),
    ],
)
def test_ways_to_name_an_image(reference, position):
    assert MATCHER.match(reference) == (None if position is None else NAMES[position])


@pytest.mark.parametrize("reference", ["1.jpg", "1"])
def test_an_ambiguous_name_lists_its_candidates(reference):
    with pytest.raises(PipelineError, match=r"cats/1\.jpg, dogs/1\.jpg"):
        MATCHER.match(reference)
    assert ImageMatcher(dict.fromkeys(NAMES[:2], ("same", "/"))).match(reference)
