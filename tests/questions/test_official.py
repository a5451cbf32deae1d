import json
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import PipelineError
from pipeline.questions.dataset import submission_note
from pipeline.questions.discovery import find_data
from pipeline.scoring.results import write_results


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
    write_results(Path("out.json"), data.read("val"), ["x", "y"])
    assert json.loads(Path("out.json").read_text())[0] == {"question_id": big, "answer": "x"}
    v2 = write_vqa("v2_", "val2014", [1, 2], annotated=[1, 3])
    with pytest.raises(PipelineError, match=rf"(?s)2 data sets.*{v1}.*{v2}"):
        find_data(None)
    with pytest.raises(PipelineError, match="do not belong together"):
        find_data(Path(v2)).read("val")


@pytest.mark.parametrize(
    ("name", "split", "count", "keys", "rule"),
    [
        ("vizwiz_val.json", "val", 200, ["image", "answer"], "2016"),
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
    commonest = [max(given, key=given.count) for given in questions.table["answers"].to_pylist()]
    write_results(Path("out.json"), questions, commonest)
    first = json.loads(Path("out.json").read_text())[0]
    assert list(first) == keys
    assert isinstance(first[keys[0]], str)
    scores = pipeline.score("out.json", split=split)
    assert (scores["questions"], scores["rule"]) == (count, rule)
    assert scores["overall"] > 85
    assert len(scores["perAnswerType"]) > 1


def test_ok_vqas_val_is_held_back():
    write_vqa("", "train2014", [1], annotated=[1])
    val = Path(write_vqa("", "val2014", [2], annotated=[2]))
    assert not find_data().held_back
    info = {"info": {"description": "This is v1.0 of the OK-VQA dataset."}}
    val.write_text(json.dumps(json.loads(val.read_text()) | info))
    assert find_data().held_back


def test_official_files_can_be_grouped_and_given_by_split():
    train = write_vqa("v2_", "train2014", [1], annotated=[1])
    split = find_data([f"val={train}"], columns="group=image_id").choose()
    assert (split.name, split.kind) == ("val", "vqa")
    assert split.table.select(["answers", "group"]).to_pylist() == [
        {"answers": ["a1"], "group": "42"}
    ]


def test_gqas_shards_and_submission():
    def write(name, key, **more):
        Path(name).write_text(json.dumps({key: {"imageId": "n1", "question": "q", **more}}))

    Path("train_all_questions").mkdir()
    for shard in (0, 1):
        write(f"train_all_questions/train_all_questions_{shard}.json", f"0{shard}", answer="x")
    write("train_balanced_questions.json", "00", answer="x")
    write("val_balanced_questions.json", "1", answer="x")
    for name in ("test_balanced", "challenge_all", "submission_all"):
        write(f"{name}_questions.json", "02", isBalanced=True)
    for data in (find_data(), find_data("val_balanced_questions.json")):
        assert data.splits == ["train", "val", "test", "challenge-all", "submission", "train-all"]
        assert data.read("train-all").table["id"].to_pylist() == ["00", "01"]
    notes = [submission_note(data, data.read(name)) for name in ("val", "submission", "test")]
    assert notes[:2] == [None, None]
    assert "--split submission" in notes[2]
    write_results(Path("out.json"), data.read("submission"), ["x"])
    assert json.loads(Path("out.json").read_text()) == [{"questionId": "02", "prediction": "x"}]
