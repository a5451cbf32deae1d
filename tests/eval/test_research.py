"""From a first model to a paper's table: splits, spellings, details, cells and comparisons."""

import base64
import csv
import io
import json
import re
import shlex
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.data.pictures import Folders
from pipeline.data.splits import Located
from pipeline.encoders.encoder import Encoder
from pipeline.inference.disputes import file_names
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.answer_map_file import read_answer_map
from pipeline.questions.answers import answer_class
from pipeline.questions.discovery import find_data
from pipeline.questions.spellings import look_alikes
from pipeline.report import page
from pipeline.scoring.breakdown import scores_by
from pipeline.scoring.writers import WRITERS
from tests.eval.test_reports import table_in
from tests.support.project import COLORS, SMALL, invoke, ok, picture, refused, settings
from tests.support.tables import read_rows

pytestmark = pytest.mark.usefixtures("two_members")
QUICK = (*SMALL, *settings(learning_rate=0.003, warmup_steps=0), "--epochs", 3)
PUBLISHED = ("--columns", "split=kind", "--splits", "train=Free+para,test=test_free+test_para")


def write(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_published():
    """One file, with two values for training and two for test, and ids."""
    rows = [
        row | {"kind": prefix + ("free", "para")[at % 2]}
        for prefix, name in (("", "train"), ("test_", "val"))
        for at, row in enumerate(read_rows(f"{name}.csv"))
    ]
    write("own/published.csv", [{"qid": at} | row for at, row in enumerate(rows)])


def write_batch(name, seeds):
    """New pictures, and questions whose ids start again."""
    Path(name).mkdir()
    colors = {seed: list(COLORS)[seed % 3] for seed in seeds}
    for seed, color in colors.items():
        picture(seed, COLORS[color]).save(f"{name}/{seed}.png")
    rows = [{"image": f"{s}.png", "question": "Name the tint", "answer": colors[s]} for s in seeds]
    write(f"own/{name}.csv", [{"qid": at} | row for at, row in enumerate(rows)])


def test_splits_are_made_of_the_values_given_and_the_run_remembers_them(project):
    write_published()
    data = ("--data", "own/published.csv")
    sizes = {name: s["questions"] for name, s in ok("data", *data, *PUBLISHED)["splits"].items()}
    assert sizes == {"train": 45, "test": 18}
    assert "--columns split=FIELD" in refused("data", *data, *PUBLISHED[2:])
    assert "test_para" in refused("data", *data, *PUBLISHED[:3], "train=typo")
    assert "two splits" in refused("data", *data, *PUBLISHED[:3], "train=free,test=FREE")
    ok("train", *data, *PUBLISHED, *QUICK)
    scored = ok("eval", "--split", "test")
    assert (scored["questions"], scored["trained_on"]) == (18, 0)
    again = ok("eval", *data, "--split", "test", "--results", scored["results"])
    assert again["overall"] == scored["overall"]
    assert ok("eval", "--data", "test.csv")["questions"] == 9  # which has no such column
    assert "--splits" in refused("train", *QUICK, "--splits", "train=free")
    ok("pack", "--output", "model.vqa")
    packed = ok("eval", "--run", "model.vqa", "--images", "images", *data, "--split", "test")
    assert packed["overall"] == scored["overall"]


def test_a_split_has_no_other_values_than_those_given():
    rows = [
        {"image": n, "question": "Why?", "answer": "a", "split": n} for n in ("val", "test", "1")
    ]
    write("all.csv", rows)
    found = find_data("all.csv", splits={"test": "val", "train": [1]})
    assert found.splits == ["train", "test", "other-test"]
    assert found.read("test").table["image"].to_pylist() == ["val"]


@pytest.mark.parametrize("old", ["own/published.csv", "train.csv"])
def test_a_later_file_is_trained_on_though_its_ids_repeat(project, old):
    write_published()
    write("train.csv", [{"qid": at} | row for at, row in enumerate(read_rows("train.csv"))])
    write_batch("new", range(100, 106))
    options = PUBLISHED if "own" in old else ()
    shown = ok("data", "--data", old, "--data", "own/new.csv", *options)
    assert shown["splits"]["train"]["questions"] == 45 + 6
    shutil.copy("own/new.csv", "own/again.csv")
    assert "repeated" in refused("data", "--data", "own/new.csv", "--data", "own/again.csv")


def write_asked(path, *splits):
    """A question for each value of the split column, or one with no such column. Ids are all 1."""
    asked = {"qid": 1, "question": "Why?", "answer": "a"}
    rows = [asked | {"image": f"{path}{name}.png", "split": name} for name in splits]
    write(path, rows or [asked | {"image": f"{path}.png"}])


@pytest.mark.parametrize(
    ("given", "sizes", "said"),
    [
        ("first.csv blank.csv", {"train": 2, "val": 1}, ""),
        ("train=train.csv later.csv", {"train": 2}, ""),
        ("own own/a.csv", {"all": 2}, ""),
        ("first.csv train=later.csv", {"train": 1, "val": 1}, "the 'train' of first.csv"),
        ("train.csv train=later.csv", {"train": 1, "val": 1}, "train.csv"),
        ("train.csv later.csv", {"train": 2}, "passing over val.csv"),
        ("train.csv later.csv val=val.csv", {"train": 2, "val": 1}, ""),
    ],
)
def test_no_file_is_lost_unsaid_or_read_twice(given, sizes, said):
    write_asked("first.csv", "train", "val")
    write_asked("blank.csv", "")
    for name in ("train", "val", "later", "own/a", "own/b"):
        write_asked(f"{name}.csv")
    result = invoke("data", *(f"--data={path}" for path in given.split()), "--json")
    assert {n: s["questions"] for n, s in json.loads(result.stdout)["splits"].items()} == sizes
    assert said in result.stderr


def test_ids_may_start_again_in_the_values_that_make_one_split():
    write_asked("all.csv", "train", "validate")
    assert len(find_data("all.csv", splits="train=train+validate").read("train")) == 2


def test_batches_may_spell_a_column_otherwise_and_share_a_file_name():
    asked = {"question": "Why?", "answer": "left lung"}
    write("first/rows.csv", [asked | {"image": "a", "Site": "A", "answer_type": "open"}])
    write("later/rows.csv", [asked | {"image": "b", "site": "A"}])
    write("theirs.csv", [{"question_id": n, "answer": "lung"} for n in (1, 2)])
    files = ["first/rows.csv", "later/rows.csv"]
    scored = pipeline.evaluate(data=files, results="theirs.csv", by="site")
    assert scored["by"]["site"]["A"]["questions"] == scored["token_f1"]["questions"] == 2
    assert file_names(find_data(files)) == files


def test_a_batch_may_use_the_names_of_earlier_pictures(project):
    Path("later").mkdir()
    picture(100, COLORS["blue"]).save("later/9.png")  # images/9.png is red
    write("later.csv", [{"image": "9.png", "question": "What color is it?", "answer": "blue"}])
    pictures = Folders(["images", "later"])
    pictures.identify({})
    found = Located.find(find_data(["train.csv", "later.csv"]).read("train"), pictures)
    names = [found.images.names[at] for at in found.images.of_question]
    assert (names[0], names[-1]) == ("images/9.png", "later/9.png")
    with pytest.raises(pipeline.PipelineError, match="ambiguous"):
        Located.find(find_data("train.csv").read("train"), pictures)
    one = replace(find_data("later.csv"), batches=[Path("train.csv")])  # as a run of both finds it
    assert Located.find(one.choose(), pictures).images.names == ["later/9.png"]
    shutil.move("later.csv", "images")  # now nothing says whose later/9.png is
    shutil.move("train.csv", "images")
    with pytest.raises(pipeline.PipelineError, match="ambiguous"):
        Located.find(find_data(["images/train.csv", "images/later.csv"]).read("train"), pictures)


@pytest.mark.parametrize("name", ["9.png", "0.png"])  # of train, and of test
def test_a_batch_is_not_scored_on_stored_pictures_of_the_same_names(small, name):
    Path("later").mkdir()
    picture(100, COLORS["blue"]).save(f"later/{name}")
    write("later.csv", [{"image": name, "question": "What color is it?", "answer": "blue"}])
    assert "--images DIR" in refused("eval", "--data", "later.csv")
    assert ok("eval", "--data", "later.csv", "--images", "later")["trained_on"] == 0


def test_a_few_wins_in_a_cell_are_no_certain_lead():
    cells = scores_by({"site": {"a": np.arange(3)}}, np.ones(3), np.arange(3), np.zeros(3))
    lead = cells["site"]["a"]["difference"]
    assert lead["low"] < 0 < lead["mean"] == lead["high"] == 100


def test_answers_that_look_alike():
    same = [
        ["x-ray", "xray", "X ray", "x-rays", "X-Ray."],
        ["liver, heart", "Heart; liver", "heart and liver"],
        ["pneumonia", "pnemonia", "pneumonea", "the pneumonia"],
        ["3 cm", "3cm"],
        ["œdème", "œdeme"],
    ]
    apart = [
        "left lung",
        "right lung",
        "T1",
        "T2",
        "5",
        "-5",
        "0.5",
        ".5",
        "A+",
        "A-",
        "A",
        "2 x 3",
    ]
    apart += ["3 x 2", "hyperdense", "hypodense", "hepatitis B", "hepatitis C", "左肺", "右肺", "?"]
    apart += ["left lung, right", "right lung, left", "yellow", "mellow"]
    groups = look_alikes((answer, 1) for answer in [*chain(*same), *apart])
    assert [[answer for answer, _ in group] for group in groups] == same


@given(st.lists(st.tuples(*[st.sampled_from("aAbcd")] * 2)))
def test_a_map_merges_every_pair_whatever_its_chains_and_circles(pairs):
    merged = AnswerMap.of("map", pairs)
    for pair in pairs:
        first, second = merged.apply(pair)
        assert answer_class(first) == answer_class(second)
        assert merged.apply([first]) == [first]


@pytest.mark.parametrize(
    "text",
    [
        "spelling,answer\nR.E.D,red\n",
        "r.e.d;red",
        "Old,New\nr.e.d,red",
        "old,corrected\nr.e.d,red",
        '{"r.e.d": "red", "grey": "gray"}',
        '{"from": "r.e.d", "to": "red"}\n{"from": "grey", "to": "gray"}',
        "Our spellings\n\nfrom\tto\nr.e.d\tred\n",
    ],
)
def test_a_map_is_read_with_or_without_a_header(text):
    write(
        "val.csv",
        [{"image": "a", "question": "Why?", "answer": a} for a in ("r.e.d", "red", "old")],
    )
    Path("map.txt").write_text(text)
    before, after = ok("data"), ok("data", "--answer-map", "map.txt")
    assert (before["similar_answers"], after["similar_answers"]) == ([{"r.e.d": 1, "red": 1}], [])
    assert (after["single_answers"], after["merged"]) == (["old"], 1)
    scored = pipeline.score({1: "red", 2: "R.E.D", 3: "old"}, "val.csv", answer_map="map.txt")
    assert (scored["overall"], scored["unmerged"], scored["answer_map"]) == (100, 33.33, "map.txt")


def test_a_map_may_be_a_json_object():
    Path("map.json").write_text('{"old": "new", "two": 2}')
    assert read_answer_map("map.json").means == {"old": "new", "two": "2"}
    Path("map.json").write_text('{"x-ray": ["xray"], "2": ["two"]}')
    with pytest.raises(pipeline.PipelineError, match="each spelling its answer"):
        read_answer_map("map.json")


def test_a_map_that_is_in_doubt_is_refused():
    write("val.csv", [{"image": "a", "question": "Why?", "answer": "a"}])
    for text, cause in (
        ("a,b\nA,c", "both"),
        ("a,b,c", "two cells"),
        ("a\nb", "no row"),
        ("spelling,answer", "no row"),
    ):
        Path("map.csv").write_text(text)
        assert cause in refused("data", "--answer-map", "map.csv")


def test_a_run_keeps_its_map_and_names_it(small):
    for name in ("train", "val"):
        rows = read_rows(f"{name}.csv")
        for row in rows[2::3]:
            row["answer"] = row["answer"].replace("red", "r-e-d")
        write(f"{name}.csv", rows)
    Path("map.csv").write_text("r-e-d,red")
    assert "map.csv" in invoke("train", *QUICK, "--run", "mapped", "--answer-map", "map.csv").stdout
    Path("map.csv").unlink()
    assert "r-e-d" not in Path("mapped/vocabulary.json").read_text()
    scored = ok("eval", "--run", "mapped")
    assert scored["overall"] - scored["unmerged"] == pytest.approx(100 * 2 / 18, abs=0.02)
    assert "merged by map.csv" in invoke("eval", "--run", "mapped").stdout
    both = ok("report", "runs/default", "mapped", "--skip-baseline")
    assert both["runs"][1]["overall"] == scored["overall"]
    assert "merged by map.csv" in Path(both["report"]).read_text()


@pytest.mark.parametrize("suffix", WRITERS)
def test_details_are_the_users_rows_with_predicts_answers(small, suffix):
    rows = [{"note": f"n{at}", "score": "mine"} | r for at, r in enumerate(read_rows("val.csv"))]
    rows[1]["answer"], rows[2]["answer"] = "", "teal"
    write("own/rows.csv", rows)
    scored = ok("eval", "--data", "own/rows.csv", "--details", f"out{suffix}")
    ok("predict", "--data", "own/rows.csv", "--images", "images", "--output", "all.jsonl")
    out, predicted = read_rows(f"out{suffix}"), [r for r in read_rows("all.jsonl") if r["answer"]]
    added = ["prediction", "confidence", "score", "answer_was_trained"]
    assert list(out[0])[:9] == ["note", "input_score", "image", "question", "answer", *added]
    for ours, theirs in zip(out, predicted, strict=True):
        assert (ours["note"], ours["prediction"]) == (theirs["note"], theirs["prediction"])
        assert float(ours["confidence"] or 0) == pytest.approx(theirs["confidence"] or 0, abs=0.02)
        assert float(ours["score"]) == 100 * (ours["prediction"] == ours["answer"])
        assert str(ours["answer_was_trained"]).lower() == json.dumps(ours["answer"] != "teal")
    again = ok("eval", "--data", "own/rows.csv", "--results", f"out{suffix}")
    assert again["overall"] == scored["overall"]
    assert "--details" in refused("eval", "--details", "val.csv")


def test_cells_and_kinds_by_hand():
    asked = [("yes", "yes"), ("Yes", "no"), ("no", "no"), ("no", "No."), ("no", "liver")]
    asked += [("left lung", "left upper lung"), ("liver, heart", "liver"), ("左肺", "右肺")]
    sites = ["A", "a ", "A", "B", "B", "B", "", "B"]
    rows = [
        {"image": f"{at}.png", "question": "What?", "answer": answer, "Scan Site": site}
        for at, ((answer, _), site) in enumerate(zip(asked, sites, strict=True))
    ]
    write("val.csv", rows)
    write("theirs.csv", [{"question_id": n, "answer": a} for n, (_, a) in enumerate(asked, 1)])
    scored = ok("eval", "--results", "theirs.csv", "--by", "scan_site", "--details", "out.csv")
    cells = {v: (c["questions"], c["overall"]) for v, c in scored["by"]["scan_site"].items()}
    assert cells == {"B": (4, 0), "A": (3, 66.67), "": (1, 0)}
    figures = [
        scored[k]["value"] for k in ("sensitivity", "specificity", "token_recall", "token_f1")
    ]
    assert figures == pytest.approx([50, 66.67, 66.67, 100 * (4 / 5 + 2 / 3 + 1 / 2) / 3], abs=0.01)
    assert [row["score"] for row in read_rows("out.csv")][:2] == ["100.0", "0.0"]
    assert "Scan Site" in refused("eval", "--results", "theirs.csv", "--by", "organ")


def test_two_runs_are_compared_on_pictures_that_either_or_neither_has(small, monkeypatch):
    write_batch("new", range(100, 109))
    rows = [row | {"half": at % 2} for at, row in enumerate(read_rows("own/new.csv"))]
    write("own/new.csv", rows)
    shutil.copytree("features.zarr", "more.zarr")
    ok("train", *SMALL, "--epochs", 1, "--features", "more.zarr", "--run", "other")
    command = ("report", "runs/default", "other", "--data", "own/new.csv", "--by", "half")
    assert "--images" in refused(*command)
    unstored = ok(*command, "--images", "new", "--skip-baseline")
    each = [
        ok("eval", "--run", run, "--data", "own/new.csv", "--images", "new", "--by", "half")["by"]
        for run in ("runs/default", "other")
    ]
    assert unstored["by"] == each[0] != each[1]
    for half, cell in unstored["runs"][1]["by"]["half"].items():
        ours, theirs = (one["half"][half]["overall"] for one in each)
        assert cell["difference"]["mean"] == pytest.approx(theirs - ours, abs=0.02)
    text = Path(unstored["report"]).read_text()
    assert text.count("data:image/jpeg") == len(table_in(text, "details")) - 1 == 9
    ok("extract", "--images", "new", "--features", "more.zarr")
    monkeypatch.delattr(Encoder, "__call__")
    assert ok(*command, "--skip-baseline")["runs"] == unstored["runs"]


def test_changed_labels_are_said_once(small):
    assert ok("eval")["warnings"] == []
    rows = read_rows("val.csv")
    write("val.csv", rows[::-1])
    assert ok("eval")["warnings"] == []
    rows[0]["answer"] = "teal"
    write("own/mended.csv", rows)
    assert "labels of 1 of the 18" in invoke("eval", "--data", "own/mended.csv").stdout
    assert ok("eval", "--data", "own/mended.csv")["warnings"] == []
    assert "labels of 1 of" in ok("report", "--skip-baseline")["warnings"][0]


def test_seeds_folds_methods_and_advice(project, tiny):
    for name in ("train", "val"):  # so that the picture cannot help
        rows = read_rows(f"{name}.csv")
        write(f"{name}.csv", [row | {"answer": row["question"][:4]} for row in rows])
    command = ("fit", "--images", "images", "--weights", tiny["siglip"], "--seeds", 2, "--folds", 2)
    command += (*settings(sentence_encoder=tiny["sentence_encoder"], epochs=2),)
    result = invoke(*command, "--json")
    fitted = json.loads(result.stdout)
    assert "--weights" in result.stderr.rpartition("adds nothing")[2]
    assert "serve" not in result.stderr.split()
    runs = [pipeline.load_run(path) for path in ("runs/default", "runs/default/seed-1")]
    assert len({run.ask("images/0.png", "Why?")[0].probability for run in runs}) == 2
    each = [ok("eval", "--run", run.saved.path)["overall"] for run in runs]
    assert fitted["seeds"]["accuracies"] == each
    assert fitted["seeds"]["std"] == pytest.approx(np.std(each, ddof=1), abs=0.01)
    report = ok("report", "--split", "test")
    assert report["seeds"] == ok("eval", "--split", "test")["seeds"]
    assert report["cross_validation"]["overall"] == fitted["overall"]
    assert all(word in report["methods"] for word in ("2-fold", "2 seeds", "torch", "siglip"))
    assert "--seeds 2 --folds 2" in Path(report["report"]).read_text().rpartition("Methods")[2]


def test_a_wrong_label_is_disputed_first(small):
    for name in ("train", "val"):
        rows = read_rows(f"{name}.csv")
        rows[5]["answer"] = "blue" if rows[5]["answer"] == "red" else "red"
        write(f"{name}.csv", rows)
    report = ok("report", "--split", "test", "--skip-baseline")
    tints = [one for one in report["disputed"] if one["answer"] in COLORS]
    assert [(one["file"], one["row"]) for one in tints] == [("val.csv", 7)]
    assert len(table_in(Path(report["report"]).read_text(), "disputed")) == 1 + len(
        report["disputed"]
    )
    ok("train", *QUICK, "--epochs", 8, "--folds", 2, "--run", "folds")
    tints = [one for one in read_rows("folds/disputed.csv") if one["answer"] in COLORS]
    assert {(one["file"], one["row"]) for one in tints[:2]} == {
        ("val.csv", "7"),
        ("train.csv", "7"),
    }


def test_a_large_reports_rows_are_zipped(small, monkeypatch):
    plain = table_in(Path(ok("report", "--skip-baseline")["report"]).read_text(), "details")
    monkeypatch.setattr(page, "UNZIPPED_ROWS", 17)
    text = Path(ok("report", "--skip-baseline")["report"]).read_text()
    packed = base64.b64decode(re.search('"details.zip" href="[^,]*,([^"]*)', text)[1])
    assert [
        *csv.reader(ZipFile(io.BytesIO(packed)).read("details.csv").decode().splitlines())
    ] == plain


def test_a_call_from_python_is_recorded_as_a_command_that_repeats_it(project):
    given = {"word_vectors": "none", "scales": [3, "all"], "fusion_gate": False}
    first = pipeline.train(settings=given, columns={"id": None}, epochs=1, seed=0, run="my run")
    (command,) = ok("report", "my run", "--skip-baseline")["commands"]
    shutil.rmtree("my run")
    assert ok(*shlex.split(command)[1:])["epochs"][0]["loss"] == first["epochs"][0]["loss"]
