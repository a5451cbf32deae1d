"""Who may read a store, by what names, and what it says when the world around it has changed."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from pipeline import FeatureStore, PipelineError
from pipeline.encoders.spec import Extraction
from pipeline.pictures.sources import file_stamp
from pipeline.store import layout, origins
from pipeline.store.catalogue import Entry
from pipeline.store.folder import open_folder
from pipeline.store.writer import writing
from pipeline.system.files import printable
from pipeline.system.hashes import content_key
from pipeline.system.tensors import quick_hash, save_tensors
from tests.store.support import GRID, NAMES, read_by_workers, write_store
from tests.support.project import TINY, invoke, ok, picture, write_pictures

SPEC = Extraction(backbone="some", weights="w", size=32, channels=3, grid=(1, 1))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_read_after_the_parent_has(method):
    written, store = write_store("store"), FeatureStore("store")
    store.read([*NAMES * 3, 3])
    assert all(torch.equal(rows, written) for rows in read_by_workers(store, method))


def test_a_path_may_hold_two_dots_and_bytes_that_are_not_text():
    Path("inner").mkdir()
    address = os.fsdecode(b"inner/../caf\xe9")
    written = write_store(address)
    assert torch.equal(FeatureStore(address).read(NAMES), written)


def test_every_name_that_a_table_may_use():
    written = write_store("store", ["val2014/COCO_val2014_000000000042.jpg", "cats/Tom.png"])
    store = FeatureStore("store")
    for name in (42, np.int64(42), "42", "COCO_val2014_000000000042", Path(store.images[1])):
        assert torch.equal(store.read(name), written[:1])
    assert torch.equal(store.read(["cats\\tom.png", *torch.tensor([42])]), written.flip(0))
    with pytest.raises(PipelineError, match="no image named 43"):
        store.locations([42, 43])


def test_extra_rows_and_the_text_side():
    vision, text = {"v": torch.ones(2)}, {"t": torch.ones(3)}
    hashes = {"weights": quick_hash(vision), "text": quick_hash(text)}
    identity = Extraction(backbone="some", size=32, channels=8, grid=(2, 2), extra=1, **hashes)
    written = write_store("features.zarr", NAMES, identity)
    save_tensors(Path("features.zarr", layout.WEIGHTS), vision)
    assert layout.TEXT in invoke("verify").stdout
    save_tensors(Path("features.zarr", layout.TEXT), text)
    Path("features.zarr/derived").mkdir()
    Path("features.zarr/derived/cache").touch()
    assert ok("verify")["ok"]
    store = FeatureStore("features.zarr")
    assert store.text_weights().keys() == {"t"}
    assert torch.equal(store.read(NAMES), written[:, :4])
    assert (store.locations(NAMES[0]), store.read([]).shape) == ([4], (0, 4, 8))
    assert torch.equal(store.read_coded(NAMES)[0].decode(), written)
    ok("export", "out.h5")
    ok("import", "out.h5", "--features", "again.zarr")
    assert FeatureStore("again.zarr").identity.locations == 4


@pytest.mark.parametrize("storage", ["uint8", "float16"])
def test_zarr_reads_the_same_values(storage):
    write_store("store", NAMES[:10], structs.replace(GRID, storage=storage))
    coded = FeatureStore("store").read_coded(NAMES[:10])[0]
    assert np.array_equal(zarr.open("store", mode="r")["features"][:], coded.codes)


@pytest.mark.filterwarnings("ignore:Object at")  # zarr, of the files beside the arrays
def test_xarray_opens_a_store_with_named_dimensions():
    import xarray

    written = write_store("store", NAMES[:10])
    opened = xarray.open_zarr("store", consolidated=False)
    assert opened.features.dims == ("image", "location", "channel")
    low, step = opened.ranges.transpose("low_step", ...)
    assert np.allclose(opened.features * step + low, written, atol=1e-6)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return folder, write_store(folder)


@given(data=st.data())
def test_no_flipped_bit_in_any_file_is_read_as_features(sound, data):
    folder, written = sound
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    file = data.draw(st.sampled_from(files))
    content = file.read_bytes()
    damaged = bytearray(content)
    damaged[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(damaged)
    try:
        store = FeatureStore(folder)
        assert store.identity == GRID
        assert torch.equal(store.read(NAMES), written)
    except PipelineError:
        assert invoke("verify", "--features", folder).exit_code == 1
    finally:
        file.write_bytes(content)


def test_a_store_without_features_takes_other_settings_and_a_field_can_come_later():
    first = SPEC
    write_store("store", [], first)
    Path("store", layout.WEIGHTS).write_text("of the failed attempt")
    second = structs.replace(first, channels=8, storage="float16")
    written = write_store("store", NAMES, second)
    assert not Path("store", layout.WEIGHTS).exists()
    assert not Path("store/ranges/zarr.json").exists()
    with writing(open_folder("store"), layout.Layout.new(second, None)) as writer:
        writer.amend(structs.replace(second, range=(0.0, 4095.0)))
    store = FeatureStore("store")
    assert store.identity.range == (0, 4095)
    assert torch.equal(store.read(NAMES), written)
    with pytest.raises(PipelineError, match="other settings"):
        write_store("store", NAMES, first)


def index_files(project, names):
    """Give a project a store that knows these files of its images/ folder."""
    folder, entries = Path(project, "images").absolute(), {}
    folder.mkdir(parents=True)
    for name in names:
        file = folder / name.partition("#")[0]
        file.write_text(file.name)
        stamp = file_stamp(file)
        entries[name] = Entry(content_key(file.read_bytes()), printable(folder), stamp)
    with writing(open_folder(f"{project}/store"), layout.Layout.new(SPEC, None)) as writer:
        writer.name(entries)


@pytest.mark.parametrize("project", ["project", os.fsdecode(b"caf\xe9")], ids=["plain", "latin-1"])
def test_only_changed_content_is_stale(project):
    names = ["touched", "same-size", "longer", "deleted", "emptied.parquet#0"]
    index_files(project, names)
    images, store = Path(project, "images"), FeatureStore(f"{project}/store")
    store.check_current(names)
    for name, text in {"same-size": "SAME-SIZE", "longer": "x" * 9, "emptied.parquet": ""}.items():
        (images / name).write_text(text)
    for name in ("touched", "same-size"):
        os.utime(images / name, (1, 1))
    (images / "deleted").unlink()
    with pytest.raises(PipelineError, match=r"3 images .* emptied.parquet#0, longer, same-size\."):
        store.check_current(names)
    shutil.rmtree(images)
    store.check_current(names)


def test_a_copy_looks_at_its_own_pictures_and_hashes_them_once(monkeypatch):
    monkeypatch.setattr(origins, "REMEMBER_FROM", 2)
    index_files("first", NAMES)
    shutil.copytree("first", "copy")
    shutil.copytree("first/store", "alone/store")
    Path("alone/images").mkdir()
    for project, pictures in {"first": "first", "copy": "copy", "alone": "first"}.items():
        store = FeatureStore(f"{project}/store")
        assert store.folders() == [store.folder_of(NAMES[0])] == [Path.cwd() / pictures / "images"]
    Path("first/images/3.png").write_text("edited in the original")
    FeatureStore("copy/store").check_current(NAMES)
    hashed = []
    monkeypatch.setattr(origins, "content_key", lambda c: hashed.append(c) or content_key(c))
    Path("copy/images/5.png").write_text("5.PNG")
    with pytest.raises(PipelineError, match=r"1 image has .* 5\.png\..*copy/images"):
        FeatureStore("copy/store").check_current(NAMES)
    assert hashed == [b"5.PNG"]


def test_an_edit_in_a_copied_project_is_mended_as_advised():
    write_pictures("first/images", 3)
    ok("extract", "--images", "first/images", "--features", "first/store", *TINY)
    shutil.copytree("first", "copy")
    picture(9).save("copy/images/1.png")
    with pytest.raises(PipelineError) as refusal:
        FeatureStore("copy/store").check_current(["1.png"])
    advised = str(refusal.value).split("`")[1].split()[1:]
    assert ok(*advised)["extracted"] == 1
    for project in ("first", "copy"):
        FeatureStore(f"{project}/store").check_current(["0.png", "1.png"])


def test_another_tool_may_add_attributes():
    written = write_store("store")
    zarr.open_group("store", mode="r+").attrs["note"] = "mine"
    assert "note" in json.loads(Path("store/zarr.json").read_text())["attributes"]
    assert torch.equal(FeatureStore("store").read(NAMES), written)
