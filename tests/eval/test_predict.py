import datetime
import json
import shutil
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval.prediction import journal
from pipeline.encoders.encoder import Encoder
from pipeline.inference import predictor
from pipeline.inference.predictor import TrainedRun
from pipeline.scoring import writers
from tests.support.kinds import train_kind
from tests.support.project import COLORS, SMALL, invoke, ok, picture, refused
from tests.support.tables import read_rows

COLOR = "What color is it?"
ADDED = ("prediction", "confidence", "runner_up", "error", "unfamiliar")
EVERY = ("predict", "--images", "images", "--question", COLOR)
pytestmark = pytest.mark.usefixtures("small")


def predict(rows, output="out.jsonl", *more):
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return invoke("predict", "--images", "images", "--data", "in.jsonl", "--output", output, *more)


@pytest.fixture
def encoded(monkeypatch):
    """The number of pictures in each call of an encoder."""
    counts, call = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda s, p: counts.append(len(p)) or call(s, p))
    return counts


def test_bad_rows_are_marked_and_the_rest_answered_in_order(encoded):
    Path("images/broken.png").write_bytes(b"nothing")
    for folder, seed in (("a", 1), ("b", 2)):
        Path("images", folder).mkdir()
        picture(seed).save(f"images/{folder}/twin.png")
        shutil.copy("images/2.png", f"images/{folder}/copy.png")
    names = ["1.png", "gone.png", "0", "broken.png", "twin.png", "../val.csv", "", "copy.png"]
    rows = [{"image": name, "question": COLOR} for name in names]
    rows += [{"image": "1.png", "question": text} for text in ("", "Name the tint", "x " * 200)]
    result = predict(rows, "out.jsonl", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout).items() >= {"predicted": 4, "failed": 7}.items()
    out = read_rows("out.jsonl")
    assert [{key: row[key] for key in rows[0]} for row in out] == rows
    assert [row["prediction"] for row in out if not row["error"]] == [
        "green",
        "red",
        "blue",
        "green",
    ]
    causes = ["no picture", "decoded", "ambiguous", "no picture", "empty", "empty", "limit"]
    errors = [row["error"] for row in out if row["prediction"] is None]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert sum(encoded) == 3
    assert not list(Path().glob(".out*"))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "xlsx"])
def test_the_users_cells_are_kept_and_stay_text(kind):
    notes = ["=1+1", "007", '猫, "x"\ny', "<r><t>x</t></r>", "https://example.com", "@SUM(A1)"]
    rows = [{"=n": n, "image": "1.png", "question": COLOR, "prediction": "mine"} for n in notes]
    assert "kept as 'input_prediction'" in predict(rows, f"out.{kind}").stderr
    out = read_rows(f"out.{kind}")
    guarded = ["'" * (kind == "csv" and note[0] in "=@") + note for note in ["=n", *notes]]
    assert list(out[0]) == [guarded[0], "image", "question", "input_prediction", *ADDED]
    assert [row[guarded[0]] for row in out] == guarded[1:]
    assert {(row["input_prediction"], row["prediction"]) for row in out} == {("mine", "green")}
    assert 0 < float(out[0]["confidence"]) <= 1


def test_pictures_inside_parquet_and_its_types():
    cells = [{"bytes": Path(f"images/{n}.png").read_bytes(), "path": None} for n in (2, 0, 2)]
    own = {"day": [datetime.date(2024, 5, 1)] * 3, "n": pa.array([1, None, 3], pa.int8())}
    own |= {"big": [2**60 + 1] * 3}
    pq.write_table(table := pa.table({"image": cells, "question": [COLOR] * 3} | own), "in.parquet")
    for output in ("out.parquet", "out.xlsx"):
        ok("predict", "--images", "in.parquet", "--data", "in.parquet", "--output", output)
        assert [row["prediction"] for row in read_rows(output)] == ["blue", "red", "blue"]
    assert pq.read_table("out.parquet").select(list(own)).equals(table.select(list(own)))
    assert read_rows("out.xlsx")[0].items() >= {"day": own["day"][0], "big": str(2**60 + 1)}.items()


CELLS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "a\r", "=猫\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a") | st.just("b"), inner),
    max_leaves=3,
)


def test_any_column_can_be_written():
    @given(st.lists(CELLS, min_size=1, max_size=4), st.sampled_from(["parquet", "jsonl", "csv"]))
    def check(cells, kind):
        records = [[cell, "yes", 0.5, None, None, ""] for cell in cells]
        content = writers.Content(["own", *ADDED], lambda: iter(records), None)
        writers.write(path := Path(f"any.{kind}"), path, content)
        assert [row["prediction"] for row in read_rows(path.name)] == ["yes"] * len(cells)

    check()


def test_questions_on_every_picture_with_a_least_confidence(encoded):
    assert ok(*EVERY, "--question", "Is it red?", "--output", "all.jsonl")["predicted"] == 48
    assert sum(encoded) == 24
    every = read_rows("all.jsonl")[::2]
    assert all(row["prediction"] == list(COLORS)[int(row["image"][:-4]) % 3] for row in every)
    levels = sorted(row["confidence"] for row in every)
    least = max(pairwise(levels), key=lambda two: two[1] - two[0])
    result = ok(*EVERY, "--output", "sure.jsonl", "--min-confidence", sum(least) / 2)
    blank = [row["confidence"] <= least[0] for row in every]
    assert [row["prediction"] is None for row in read_rows("sure.jsonl")] == blank
    assert (result["unsure"], result["failed"]) == (sum(blank), 0)


def test_a_column_of_choices():
    offered = (["Red", "blue"], "yes,no", [], ["red", "cat"], ["cat", "dog"])
    result = predict([{"image": "0.png", "question": COLOR, "choices": each} for each in offered])
    first, second, free, partly, none = read_rows("out.jsonl")
    assert (first["prediction"], first["runner_up"], free["prediction"]) == ("Red", "blue", "red")
    assert {second["prediction"], second["runner_up"]} == {"yes", "no"}
    assert (partly["prediction"], partly["runner_up"]) == ("red", None)
    assert "None of the choices" in none["error"]
    assert "In 1 rows a choice" in result.stderr


@pytest.mark.parametrize("change", ["nothing", "picture", "run"])
def test_a_stopped_job_continues_unless_its_answers_are_stale(encoded, monkeypatch, tiny, change):
    answer, done = TrainedRun.answer, []

    def stopping(self, seen, *given, **more):
        if done:
            raise KeyboardInterrupt
        done.extend(seen)
        return answer(self, seen, *given, **more)

    with monkeypatch.context() as patch:
        patch.setattr(predictor, "batch_limits", lambda *_: (4, 4))
        patch.setattr(TrainedRun, "answer", stopping)
        assert invoke(*EVERY, "--output", "out.csv").exit_code == 130
    assert not Path("out.csv").exists()
    if change == "picture":
        picture(0, COLORS["blue"]).save("images/0.png")
    run = ("--run", train_kind("own", tiny)) if change == "run" else ()
    encoded.clear()
    assert ok(*EVERY, "--output", "out.csv", *run)["predicted"] == 24
    assert sum(encoded) == {"nothing": 20, "picture": 21, "run": 24}[change]
    if not run:
        assert read_rows("out.csv")[0]["prediction"] == ("blue" if change == "picture" else "red")


def test_what_is_refused_before_any_work(encoded, monkeypatch):
    table = ("predict", "--images", "images", "--data", "val.csv", "--output")
    assert "the table to answer" in refused(*table, "./val.csv")
    assert "would replace" in refused(*table, "train.csv")
    assert ".parquet" in refused(*table, "out.txt")
    assert "either" in refused(*table, "out.csv", "--question", COLOR)
    assert "several tables" in refused(*table[:4], ".", "--output", "out.csv")
    long = [{"image": "1.png", "question": COLOR, "note": "x" * 32_768}]
    assert "cut short" in predict(long, "out.xlsx").stderr
    monkeypatch.setattr(writers, "SHEET_ROWS", 18)
    assert "workbook holds 17 rows" in refused(*table, "out.xlsx")
    with suppress(KeyboardInterrupt), journal.journal_for(Path("out.csv")):
        assert "Another command" in refused(*table, "out.csv")
    assert not encoded
    assert not list(Path().glob("*out*.*sv*")) + list(Path().glob("*xlsx*"))
    Path(".out.csv.progress").write_text("damaged" * 100)
    assert ok(*table, "out.csv") == ok(*table, "out.csv")


def test_a_runs_columns_apply_where_the_table_has_them():
    Path("own").mkdir()
    Path("own/all.csv").write_text(Path("train.csv").read_text().replace("image,question", "a,b"))
    named = ("--data", "own/all.csv", "--columns", "image=a,question=b,answer=answer")
    ok("train", *named, *SMALL, "--run", "runs/named", "--epochs", 1)
    ok("pack", "--run", "runs/named", "--output", "named.vqa")
    for image, question in (("a", "b"), ("image", "question"), ("a", "question")):
        result = predict([{image: "1.png", question: COLOR}], "out.csv", "--run", "named.vqa")
        assert result.exit_code == 0, result.stderr


def test_a_splits_own_folder_decides_between_namesakes():
    for split, number in (("train", 0), ("test", 1)):
        Path("images", split).mkdir()
        shutil.copy(f"images/{number}.png", f"images/{split}/x.png")
    predict([{"image": "x.png", "question": COLOR, "split": name} for name in ("test", "train")])
    assert [row["prediction"] for row in read_rows("out.jsonl")] == ["green", "red"]


@pytest.mark.parametrize("suffix", writers.WRITERS)
@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: {"bytes": c, "path": None}, lambda c: [c]])
def test_a_picture_inside_parquet_is_named_and_its_rows_can_be_scored(wrap, suffix):
    cells = [wrap(Path(f"images/{n}.png").read_bytes()) for n in (2, 0, 2, 1)]
    columns = {"image": cells, "question": [COLOR] * 4, "answer": ["blue", "red", "blue", "no"]}
    pq.write_table(pa.table(columns), "in.parquet")
    ok("predict", "--images", "in.parquet", "--data", "in.parquet", "--output", f"out{suffix}")
    named = [row["image"] for row in read_rows(f"out{suffix}")]
    assert named == [f"in.parquet#{row}" for row in range(4)]
    assert ok("eval", "--results", f"out{suffix}", "--data", "in.parquet")["overall"] == 75


def test_numbered_answers_are_choices_if_they_are_in_the_training_file():
    Path("own").mkdir()
    header = "image,question,answer1,answer2"
    Path("own/train.csv").write_text(f"{header},answer\n0.png,{COLOR},red,blue,red\n")
    Path("own/test.csv").write_text(f"{header}\n1.png,{COLOR},yes,no\n")
    ok("predict", "--images", "images", "--data", "own/test.csv", "--output", "out.csv")
    (row,) = read_rows("out.csv")
    assert {row["prediction"], row["runner_up"]} == {"yes", "no"}


@pytest.mark.parametrize("suffix", writers.WRITERS)
def test_half_an_emoji_or_no_question_marks_only_its_row(suffix):
    good = {"image": "1.png", "question": COLOR, "choices": ["red", "green"], "note\ud83d": ""}
    changes = [{"question": None}, {"question": float("nan")}, {"choices": ["red", "\ud83d"]}]
    changes += [{"question": "What\ud83d"}, {"image": "\ud83d"}, {"note\ud83d": "a\ud83d"}]
    assert predict([good | change for change in changes], f"out{suffix}").exit_code == 1
    *failed, last = read_rows(f"out{suffix}")
    assert all(row["error"] and not row["prediction"] for row in failed)
    assert (last["prediction"], last["note\\ud83d"]) == ("green", "a\\ud83d")


def test_pictures_may_lie_in_several_folders():
    Path("more").mkdir()
    shutil.copy("images/2.png", "more/new.png")
    predict(
        [{"image": n, "question": COLOR} for n in ("1.png", "new.png")],
        "out.jsonl",
        "--images",
        "more",
    )
    assert [row["prediction"] for row in read_rows("out.jsonl")] == ["green", "blue"]
    assert ok(*EVERY, "--images", "more", "--output", "all.csv")["predicted"] == 25
    assert read_rows("all.csv")[-1]["image"] == "more/new.png"


def test_rows_with_answers_about_training_pictures_are_warned_of():
    command = ("predict", "--images", "images", "--output", "out.csv", "--data")
    assert "TRAINED ON 15 of the 15" in ok(*command, "train.csv")["warnings"][0]
    assert ok(*command, "test.csv")["warnings"] == []
