import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.scoring.results import write_results
from tests.support.project import invoke, ok


def write(*names, splits=None):
    """Each file asks about a picture of its own name, once for each of the `splits`."""
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        row = {"image": ascii(name.name).strip("'"), "question": "q", "answer": "x"}
        rows = [row | {"split": split} for split in splits] if splits else [row]
        if name.suffix == ".parquet":
            with name.open("wb") as file:
                pq.write_table(pa.Table.from_pylist(rows), file)
        elif name.suffix == ".csv":
            name.write_text("\n".join(map(",".join, [rows[0], *(r.values() for r in rows)])))
        else:
            name.write_text(json.dumps(rows))


def counts(data):
    return {name: len(data.read(name)) for name in data.splits}


@pytest.mark.parametrize(
    ("names", "splits", "passed"),
    [
        ("TrainData.csv ValidationData.csv", "train val", ""),
        ("trainset.json testset.json", "train test", ""),
        ("eval_train.csv eval_test.csv", "train test", ""),
        ("train.csv val.csv eval.csv holdout.csv", "train val eval holdout", ""),
        ("train.csv dev.json extra.csv", "train val", "extra.csv"),
        ("train.csv val.csv external_test.csv", "train val", "external_test.csv"),
        ("train.csv val.csv train/old.csv", "train val", "train/old.csv"),
        ("train.csv data/train.csv", "train", "data/train.csv"),
        ("questions.csv my_eval.csv", "all", "my_eval.csv"),
        ("train/qa.csv valid/qa.csv", "train val", ""),
        ("train/train_human.json val/val_human.json", "train val", ""),
        ("data/train/metadata.csv", "train", ""),
        ("test/train.csv test/val.csv", "train val", ""),
        ("train/0000.parquet train/0001.parquet test/0000.parquet", "train train test", ""),
        ("train_part1.csv train_part2.csv val.csv", "train train val", ""),
        ("train-00000-of-00001-ab12.parquet test-00000-of-00001-9f.parquet", "train test", ""),
    ],
)
def test_the_usual_names_and_folders(names, splits, passed, capsys):
    write(*names.split())
    expected = {name: splits.split().count(name) for name in splits.split()}
    data = find_data()
    assert (counts(data), data.passed_over) == (expected, passed.split())
    assert passed in capsys.readouterr().err
    assert counts(find_data(data.given)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.csv b.csv", "2 data sets"),
        ("train_1.csv train_2.csv", "2 data sets"),
        ("train.csv my_val.csv", "SPLIT=PATH"),
        ("train.csv train.json", "the same split"),
        ("train-00000-of-00002.parquet", "2 shards"),
    ],
)
def test_what_is_in_doubt_is_refused(names, message):
    write(*names.split())
    with pytest.raises(PipelineError, match=message):
        counts(find_data())


def test_splits_can_be_given():
    write("a.csv", "b.csv", "c=1.csv", "more/x.csv", "more/y.csv")
    for given in (
        ["train=a.csv", "train=b.csv", "Validation=more"],
        {"train": ["a.csv", Path("b.csv")], "val": "more"},
        ["a.csv", "b.csv", "val=more"],
    ):
        data = find_data(given)
        assert counts(data) == counts(find_data(data.given)) == {"train": 2, "val": 2}
        assert data.read("train").table["id"].to_pylist() == ["1", "2"]
    assert counts(find_data(["c=1.csv"])) == {"all": 1}
    assert counts(find_data(["a.csv", "val=b.csv"])) == {"train": 1, "val": 1}


def test_a_file_named_on_its_own_is_scored_whole():
    write("train.csv", "val.csv", "test.csv", "new.csv")

    def chosen(data, name=None):
        return find_data(data).choose(name).table["image"].to_pylist()

    assert chosen("new.csv") == chosen("new.csv", "test") == ["new.csv"]
    assert chosen(["test.csv"]) == chosen("train.csv", "test") == ["test.csv"]
    assert chosen(None) == chosen(find_data("train.csv").given) == ["val.csv"]


def test_a_split_column_against_the_files_names():
    write("train.csv", "val.csv", splits=["train"])
    assert counts(find_data()) == {"train": 1, "val": 1}
    write("train.csv", "val.csv", splits=["popular", "random"])
    assert counts(find_data()) == {"train": 2, "val": 2}
    write("train.csv", "val.csv", splits=["train", "test"])
    with pytest.raises(PipelineError, match="--columns split="):
        counts(find_data())
    assert counts(find_data(columns="split=")) == {"train": 2, "val": 2}
    assert counts(find_data(["train=train.csv"])) == {"train": 1}


def test_a_split_that_cannot_be_read_is_not_passed_over():
    write("qa_train.csv")
    Path("qa_val.csv").write_text("foto,frage\na,q")
    with pytest.raises(PipelineError, match=r"qa_val\.csv.*foto, frage"):
        find_data().read("val")


def test_other_files_and_our_own_outputs_are_no_data_sets():
    write("questions.csv")
    for name in ("results-val.json", "val.json", "test.csv", "train.jsonl", "out.json.gz"):
        write_results(Path(name), find_data("questions.csv").choose(), ["x"])
    Path("val_predictions.csv").write_text("image,question,prediction,confidence,error\na,q,x,1,")
    Path("captions_train.csv").write_text("image,text\na,A cat")
    Path("train.txt").write_text("a.png\nb.png")
    Path("README.txt").write_text("These are questions, with answers.\nWhy?")
    Path("metrics.jsonl").write_text('{"epoch": 1, "question_only": 2}\n{"epo')
    data = find_data()
    assert (data.anchor.name, data.passed_over) == ("questions.csv", [])


def test_names_that_are_not_utf_8():
    folder = os.fsdecode(b"caf\xe9")
    write(
        f"{folder}/{folder}_train.parquet", f"{folder}/{folder}_val.csv", f"{folder}/{folder}.json"
    )
    assert list(ok("data", "--data", folder)["splits"]) == ["train", "val"]
    assert "caf\\xe9_val.csv" in invoke("data", "--data", folder).stdout


def test_data_does_not_load_torch():
    write("train.parquet", "val.csv")
    code = (
        "import sys; from pipeline.cli.group import main\n"
        "main(['data'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "val: 1 questions" in done.stdout
