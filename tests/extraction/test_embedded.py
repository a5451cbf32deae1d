import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline import FeatureStore
from pipeline.errors import PipelineError
from pipeline.pictures import embedded
from pipeline.pictures.sources import Reader, Source
from pipeline.store import scan
from pipeline.system.hashes import content_key
from tests.extraction.test_naming import read_picture
from tests.pictures.test_images import saved
from tests.support.project import TINY, invoke, ok, picture, relative_error, write_pictures

PNG = [saved(picture(seed), "PNG") for seed in range(6)]
EXTRACT = ("extract", *TINY, "--images")
FORMS = {
    "struct": lambda content: {"bytes": content, "path": None},
    "list": lambda content: [{"bytes": content, "path": "a.png"}] * 2 if content else [],
    "binary": lambda content: content,
}
SCRIPT = """
import os, torch
from pipeline import extract
from pipeline.store import layout

layout.MAX_SHARD_ROWS = 4
print("started")
state = lambda: (dict(os.environ), torch.get_num_threads())
before = state()
result = extract("t.parquet", backbone="resnet18", weights="random", stage=2, size=32, workers=1)
print(result["extracted"], state() == before)
"""


def write_table(path, contents, form="struct", group=3, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({**columns, "image": [FORMS[form](content) for content in contents]})
    pq.write_table(table, path, row_group_size=group)


@pytest.mark.parametrize("form", FORMS)
def test_each_content_is_computed_once_as_its_file_would_be(form):
    write_table("set/data/train.parquet", [PNG[0], PNG[0], None, PNG[1]], form, sound=[b"ID3"] * 4)
    pq.write_table(pa.table({"question": ["What?"]}), "set/questions.parquet")
    assert ok(*EXTRACT, "set")["failed"] == []
    store, names = FeatureStore("features.zarr"), [f"data/train.parquet#{row}" for row in (0, 1, 3)]
    assert sorted(store.images) == names
    assert store.keys(names) == [content_key(PNG[seed]) for seed in (0, 0, 1)]
    assert len(pq.read_table("features.zarr/shards")) == 2
    assert read_picture(store.index[names[2]].origin, names[2]) == PNG[1]
    write_pictures("files", 2)
    ok(*EXTRACT, "files", "--features", "files.zarr")
    assert torch.equal(store.read(names[1:]), FeatureStore("files.zarr").read(["0.png", "1.png"]))


def test_a_rerun_reads_only_what_failed_and_follows_a_rewritten_table(monkeypatch):
    write_table("t.parquet", [PNG[0], b"junk", PNG[1], PNG[2]])
    invoke(*EXTRACT, "t.parquet")
    hashed = []
    monkeypatch.setattr(scan, "content_key", lambda c: hashed.append(c) or content_key(c))
    again = json.loads(invoke(*EXTRACT, "t.parquet", "--json").stdout)
    assert (hashed, again["skipped"], again["failed"][0]["image"]) == ([b"junk"], 3, "t.parquet#1")
    write_table("t.parquet", [PNG[2], PNG[3]])
    assert ok(*EXTRACT, "t.parquet")["extracted"] == 1
    keys = {name: entry.key for name, entry in FeatureStore("features.zarr").index.items()}
    assert keys == {"t.parquet#0": content_key(PNG[2]), "t.parquet#1": content_key(PNG[3])}


def test_a_row_of_two_pictures_is_named_and_not_cut_to_its_first():
    write_table("t.parquet", [PNG[:2], [None, PNG[2]]], "binary")
    (failure,) = json.loads(invoke(*EXTRACT, "t.parquet", "--json").stdout)["failed"]
    assert (failure["image"], "2 pictures" in failure["reason"]) == ("t.parquet#0", True)
    assert FeatureStore("features.zarr").images == ["t.parquet#1"]


def test_an_edit_that_keeps_a_tables_size_is_noticed_in_its_rows():
    def write(*seeds):
        contents = [saved(picture(seed), "BMP") for seed in seeds]
        plain = {"compression": "none", "write_statistics": False}
        pq.write_table(pa.table({"image": contents}), "t.parquet", **plain)
        os.utime("t.parquet", (sum(seeds), sum(seeds)))
        return Path("t.parquet").stat().st_size

    size = write(0, 1, 2)
    ok(*EXTRACT, "t.parquet")
    store = FeatureStore("features.zarr")
    assert write(0, 5, 2) == size
    with pytest.raises(PipelineError, match=r"1 image has .*: t.parquet#1\.") as refusal:
        store.check_current(store.images)
    assert ok(*shlex.split(str(refusal.value).split("`")[1])[1:])["extracted"] == 1
    FeatureStore("features.zarr").check_current(store.images)


def test_every_column_of_pictures_is_read_and_a_cut_table_is_named():
    write_table("set/t.parquet", PNG[:1], before=PNG[1:2])
    Path("set/cut.parquet").write_bytes(Path("set/t.parquet").read_bytes()[:-20])
    result = json.loads(invoke(*EXTRACT, "set", "--json").stdout)
    assert [failure["image"] for failure in result["failed"]] == ["cut.parquet"]
    assert read_picture("set", "t.parquet#0.1") == PNG[0]
    assert sorted(FeatureStore("features.zarr").images) == ["t.parquet#0", "t.parquet#0.1"]


@given(rows=st.lists(st.integers(0, 19), max_size=8), group=st.integers(1, 20))
def test_rows_are_read_in_any_order(rows, group):
    contents, reader = [PNG[0][:8] + bytes([row]) for row in range(20)], Reader()
    write_table("t.parquet", contents, group=group)
    assert [reader.read(Source("t.parquet", row)) for row in rows] == [contents[r] for r in rows]


def test_a_large_row_group_is_read_once_and_never_held(monkeypatch):
    contents = [PNG[0] + bytes([row]) * 100_000 for row in range(200)]
    plain = {"compression": "none", "use_dictionary": False, "write_batch_size": 4}
    pq.write_table(pa.table({"image": contents}), "t.parquet", **plain)
    opened, row_group, reader, held = [], embedded.row_group, Reader(), []
    monkeypatch.setattr(embedded, "row_group", lambda *a: opened.append(a) or row_group(*a))
    before = pa.total_allocated_bytes()
    for row in range(200):
        assert reader.read(Source("t.parquet", row)) == contents[row]
        held.append(pa.total_allocated_bytes() - before)
    assert len(opened) == 1
    assert max(held) < 8e6  # of 20 MB


def test_a_script_with_no_main_guard_extracts_a_table_on_dask():
    write_table("t.parquet", PNG)
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300)
    assert done.stdout == "started\n6 True\n", done.stderr
    ok(*EXTRACT, "t.parquet", "--features", "here.zarr")
    there, here = FeatureStore("features.zarr"), FeatureStore("here.zarr")
    assert relative_error(there.read(here.images), here.read(here.images)) < 0.01
