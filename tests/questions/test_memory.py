import base64
import csv
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import pipeline
from pipeline.errors import PipelineError
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.memory import ROWS, saved_rows
from pipeline.system.hashes import content_key
from tests.questions.test_layouts import A, B, said
from tests.support.project import ok, picture

BY_COLUMN = {name: [A[name], B[name]] for name in A}
TABLES = {
    "dicts": lambda: [A, B | {"answer": 2}],
    "generator": lambda: (record for record in (A, B)),
    "columns": lambda: BY_COLUMN,
    "arrays": lambda: {name: np.array(cells) for name, cells in BY_COLUMN.items()},
    "arrow": lambda: pa.table(BY_COLUMN),
    "arrow stream": lambda: pa.table(BY_COLUMN).to_reader(),
    "pandas": lambda: pd.DataFrame([A, B]).astype({"answer": "category"}).set_index("image"),
    "mixed pandas": lambda: pd.DataFrame([A | {"seen": pd.NaT}, B | {"answer": np.int64(2)}]),
    "polars": lambda: pl.DataFrame([A, B]),
    "lazy polars": lambda: pl.LazyFrame([A, B]),
    "datasets": lambda: (
        datasets.Dataset.from_list([B, A]).class_encode_column("answer").select([1, 0])
    ),
    "streamed": lambda: datasets.Dataset.from_list([A, B]).to_iterable_dataset(),
    "by split": lambda: {"train": [B], "val": pd.DataFrame([A, B])},
    "DatasetDict": lambda: datasets.DatasetDict(validation=datasets.Dataset.from_list([A, B])),
}


@pytest.fixture
def small(tiny):
    return {"model": "light", "sentence_encoder": str(tiny["sentence_encoder"])}


def table(data, **options):
    with saved_rows(data, **options) as rows:
        return find_data(rows.data, **options).choose().table


def rows_of(split, image=str):
    with Path(f"{split}.csv").open() as file:
        return [row | {"image": image(row["image"])} for row in csv.DictReader(file)]


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_reads_as_a_file(kind):
    assert said(table(TABLES[kind]())) == [tuple(A.values()), tuple(B.values())]
    assert pipeline.score({1: "yes", 2: "3"}, TABLES[kind]())["overall"] == 50


def test_two_tables_of_one_split_are_both_read():
    data = {"dev": [A], "validation": [B]}
    assert said(table(data)) == [tuple(A.values()), tuple(B.values())]


def test_paths_pass_through_in_every_form():
    pd.DataFrame([A, B]).to_csv("x.csv")
    for data in (["x.csv"], [("val", "x.csv")], {"val": ["x.csv"]}, Path().glob("*.csv")):
        assert len(table(data)) == 2


def test_other_names_gaps_and_results_in_a_frame():
    frame = pd.DataFrame(
        {"Foto": list("abc"), "Frage": ["q"] * 3, "n": np.float32([0.1, np.nan, 2])}
    )
    columns = "image=Foto,question=Frage,answer=n"
    assert said(table(frame, columns=columns)) == [("a", "q", "0.1"), ("c", "q", "2")]
    results = frame.assign(prediction=["0.1", "x", "3"])[::-1]
    assert pipeline.score(results, frame, columns=columns)["overall"] == 50


@pytest.mark.parametrize("data", [[], 7, [1, 2], {"image": ["a"], "question": []}, pd.Series([1])])
def test_what_is_no_table_is_refused(data):
    with pytest.raises(PipelineError, match="data="):
        table(data)


def test_a_picture_is_the_same_however_a_row_holds_it():
    picture(1).save("a.jpg")
    content = Path("a.jpg").read_bytes()
    text, loaded = base64.b64encode(content).decode(), Image.open("a.jpg")
    loaded.load()
    held = [content, {"bytes": content, "path": None}, [content] * 2, text, loaded]
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{text}"}}]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "q"}]}]
    hub = datasets.Dataset.from_list([A | {"image": content}]).cast_column(
        "image", datasets.Image()
    )
    on_disk = datasets.Dataset.from_list([A | {"image": "a.jpg"}]).cast_column(
        "image", datasets.Image()
    )
    for data in (on_disk, [A | {"image": cell} for cell in held], [{"messages": chat}], hub):
        assert set(table(data)["image"].to_pylist()) == {f"content:{content_key(content)}"}


def test_a_picture_made_in_memory_is_saved_exactly_and_a_mask_is_not():
    picture(1).save("a.png")
    edited = Image.open("a.png")
    edited.putpixel((0, 0), (1, 2, 3))
    data = [A | {"image": cell, "mask": picture(2)} for cell in (edited, np.array(edited))]
    with saved_rows(data) as rows:
        (file,) = rows.pictures.iterdir()
        with Image.open(file) as saved:
            assert saved.tobytes() == edited.tobytes()
    assert not file.exists()


def test_a_run_keeps_its_rows_and_is_the_run_of_the_same_files(project, small):
    by_file = pipeline.train(run="by-file", settings=small, epochs=2)["epochs"]
    data = {s: rows_of(s, lambda name: Image.open(f"images/{name}")) for s in ("train", "val")}
    assert len(pipeline.Dataset(data=data, split="val")) == 18
    for file in Path().glob("*.csv"):
        file.unlink()
    pipeline.train(data=data, settings=small, epochs=1)
    by_rows = pipeline.train(settings=small, epochs=2)["epochs"]
    assert [e["val_loss"] for e in by_rows] == pytest.approx([e["val_loss"] for e in by_file])
    with pytest.raises(PipelineError, match=r"other data.*val\.jsonl have changed"):
        pipeline.train(data=data | {"val": data["val"][1:]}, settings=small, epochs=2)
    assert len(list(Path("runs/default", ROWS).iterdir())) == 1
    shutil.move("runs/default", "moved")
    own = ok("eval", "--run", "moved", "--features", "features.zarr")
    assert (own["split"], own["questions"]) == ("val", 18)
    assert ok("report", "moved", "--features", "features.zarr")["question_only"] is not None


def test_evaluate_knows_a_runs_own_rows_from_others(project, small):
    frame = pd.DataFrame(rows_of("train"))
    pipeline.train(data=frame, settings=small, epochs=1)
    own, other = pipeline.evaluate(data=frame), pipeline.evaluate(data=pl.DataFrame(rows_of("val")))
    assert (own["split"], own["trained_on"], other["questions"]) == ("val", 0, 18)


def test_finetune_takes_its_pictures_from_the_rows(project):
    data = rows_of("train", lambda name: np.array(Image.open(f"images/{name}")))
    shutil.rmtree("images")
    network = {"backbone": "resnet18", "weights": "random", "stage": 2, "size": 32, "blocks": "2:2"}
    small = {"word_vectors": "none", "classifier_width": 8}
    run = pipeline.finetune(data=data, settings=small, epochs=1, **network)["run"]
    assert ok("eval", "--run", run)["questions"] == 6


def test_fit_takes_its_pictures_from_the_rows(project, tiny):
    def held(split):
        rows = rows_of(split, lambda name: Path("images", name).read_bytes())
        return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())

    data, new = datasets.DatasetDict(train=held("train"), validation=held("val")), held("test")
    shutil.rmtree("images")
    small = {"sentence_encoder": str(tiny["sentence_encoder"]), "epochs": 1, "classifier_width": 8}
    fitted = pipeline.fit(data=data, weights=tiny["siglip"], settings=small)
    assert ok("eval")["overall"] == fitted["overall"]
    assert pipeline.evaluate(data=new)["questions"] == 9


def test_train_finds_the_rows_pictures_in_a_store_made_from_them(small):
    data = [A | {"image": picture(n), "answer": "ab"[n % 2]} for n in range(6)]
    network = {"backbone": "resnet18", "weights": "random", "stage": 2, "size": 32}
    pipeline.extract(data, **network)
    pipeline.train(data=data, settings=small, epochs=1)
    assert ok("report", "--skip-baseline")["questions"] == 1
    assert "data:image/" in Path("runs/default/report.html").read_text()


def test_a_frames_index_may_be_its_ids_and_a_date_has_no_time():
    pandas = pytest.importorskip("pandas")
    dates = pandas.to_datetime(["2020-01-02", "2020-01-01"])
    ids = pandas.RangeIndex(2, 0, -1, name="question_id")
    frame = pandas.DataFrame({"image": "a", "question": "When?", "answer": dates}, ids)
    assert pipeline.score({1: "2020-01-01", 2: "2020-01-02"}, frame)["overall"] == 100
