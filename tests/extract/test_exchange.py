import base64
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from msgspec import structs

from pipeline import FeatureStore
from pipeline.encoders.spec import mismatch
from tests.support.project import ok, refused, relative_error


def tsv_line(image_id, features):
    cells = [
        base64.b64encode(a.astype("<f4").tobytes()).decode() for a in (features[:, :4], features)
    ]
    return "\t".join([str(image_id), "640", "480", str(len(features)), *cells]) + "\r\n"


@pytest.fixture
def boxes():
    random = np.random.default_rng(0)
    boxes = {str(100 + i): random.random((2 + 3 * i, 16), np.float32) for i in range(4)}
    Path("boxes.tsv").write_text("".join(tsv_line(*item) for item in boxes.items()))
    return boxes


def test_a_varying_number_of_boxes_trains_and_survives_export(boxes):
    assert ok("import", "boxes.tsv")["imported"] == 4
    assert ok("import", "boxes.tsv")["skipped"] == 4
    ok("export", "out.h5")
    ok("import", "out.h5", "--features", "again.zarr")
    for store in map(FeatureStore.open, ("features.zarr", "again.zarr")):
        assert store.locations(boxes) == [2, 5, 8, 11]
        for values, original in zip(store.read(boxes), boxes.values(), strict=True):
            assert np.allclose(values[: len(original)], original, atol=0.005)
    rows = [f"COCO_val2014_{int(name):012d}.jpg,which,n{name}" for name in boxes]
    for split in ("train", "val"):
        Path(f"{split}.csv").write_text("\n".join(["image,question,answer", *rows]))
    ok("train", "--epochs", 2)
    assert ok("eval")["questions"] == 4
    assert "imported features" in refused("ask", "any.jpg", "which?")


def test_lxmerts_layout(shared):
    file = shared / "formats" / "train2014_obj36.tsv"
    ok("import", file)
    name, *_, cell = file.read_text().splitlines()[0].split("\t")
    original = torch.frombuffer(bytearray(base64.b64decode(cell)), dtype=torch.float32)
    features = FeatureStore.open("features.zarr").read([name])
    assert features.shape == (1, 36, 2048)
    assert relative_error(features.flatten(), original) < 0.005


def test_hdf5_round_trip_is_exact_in_float16():
    maps = np.random.default_rng(0).normal(size=(3, 8, 2, 3)).astype("f2")
    with h5py.File("in.h5", "w") as file:
        file["features"], file["ids"] = maps, np.array([11, 25, 42], np.int32)
    ok("import", "in.h5", "--storage", "float16")
    assert np.array_equal(FeatureStore.open("features.zarr").read(["25"])[0, 4], maps[1, :, 1, 1])
    ok("export", "out.h5")
    with h5py.File("out.h5") as file:
        assert (file["features"].dtype, file["ids"].dtype) == (np.float16, np.int32)
        assert np.array_equal(file["features"], maps)
        assert file["ids"][:].tolist() == [11, 25, 42]
    assert "already exists" in refused("export", "out.h5")
    assert "out.h5" in refused("export", "out.csv")


def test_bad_files_are_refused(boxes):
    ok("import", "boxes.tsv")
    for content, message in (
        (Path("boxes.tsv").read_text().replace("10", "20")[:-40], "row 4"),
        (tsv_line(1, np.full((2, 16), np.nan)), "not finite"),
        (tsv_line(1, np.ones((101, 16))), "--max-boxes"),
        (tsv_line(1, boxes["100"]) + tsv_line(1, boxes["101"]), "twice"),
        (tsv_line(100, boxes["100"] + 0.01), "already has other images"),
        ("image,question\n", "tab-separated"),
    ):
        Path("bad.tsv").write_text(content)
        assert message in refused("import", "bad.tsv")
    assert FeatureStore.open("features.zarr").images == list(boxes)


@pytest.mark.parametrize("keep", [6, 30, -41, -3])
def test_a_cut_row_is_passed_over_only_if_it_comes_whole_too(boxes, keep):
    lines = [tsv_line(*item) for item in boxes.items()]
    Path("cut.tsv").write_text("".join([lines[0][:keep] + "\n", *lines[1:]]))
    Path("rest.tsv").write_text(lines[0])
    assert "cut.tsv, row 1" in refused("import", "cut.tsv")
    ok("import", "cut.tsv", "rest.tsv")
    Path("both.tsv").write_text(Path("cut.tsv").read_text() + lines[0])
    assert ok("import", "both.tsv", "--features", "other.zarr")["imported"] == 4
    for store in map(FeatureStore, ("features.zarr", "other.zarr")):
        assert np.allclose(store.read("100")[0], boxes["100"], atol=0.005)


def write_detected(file, detector, ids):
    """Each detector favours its own channels, though less than each picture does."""
    favour, lines = np.random.default_rng(detector).normal(0, 0.5, 64), []
    for number in ids:
        random = np.random.default_rng([detector, number])
        values = favour + random.normal(size=64) + random.normal(size=(4, 64))
        lines.append(tsv_line(number, values.clip(0)))
    Path(file).write_text("".join(lines))


def test_files_of_one_detector_go_together_and_anothers_do_not():
    write_detected("train.tsv", 1, range(40))
    write_detected("val.tsv", 1, range(100, 130))
    write_detected("other.tsv", 2, range(200, 230))
    assert ok("import", "train.tsv", "val.tsv", "--features", "together.zarr")["imported"] == 70
    assert "different detectors" in refused("import", "train.tsv", "other.tsv")
    assert not Path("features.zarr").exists()
    ok("import", "train.tsv")
    before = FeatureStore("features.zarr").identity
    assert ok("import", "val.tsv")["imported"] == 30
    assert "--like features.zarr" in refused("import", "other.tsv")
    assert ok("import", "other.tsv", "--like", "features.zarr")["imported"] == 30
    assert FeatureStore("features.zarr").identity == before


def test_a_run_takes_its_own_detectors_features_from_any_store():
    write_detected("train.tsv", 1, range(40))
    write_detected("val.tsv", 1, range(100, 130))
    write_detected("other.tsv", 2, range(100, 130))
    for name in ("train", "val", "other"):
        ok("import", f"{name}.tsv", "--features", name)
    trained, own, other = (FeatureStore(name).identity for name in ("train", "val", "other"))
    assert not mismatch(trained, own)
    assert "detector" in mismatch(trained, other)
    assert not mismatch(structs.replace(trained, detector=None), other)  # as in older runs
