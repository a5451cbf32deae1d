from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from pipeline import FeatureStore, load_run
from pipeline.encoders.spec import mismatch
from pipeline.pictures.images import picture_of, pixels_of
from tests.support.project import TINY, invoke, ok, refused, relative_error, write_pictures

EXTRACT = ("extract", *TINY, "--images")


def write_scans(folder, levels, dtype=np.uint16):
    Path(folder).mkdir(exist_ok=True)
    for level in levels:
        values = level + np.random.default_rng(0).integers(0, 200, (40, 40))
        tifffile.imwrite(f"{folder}/{level}.tif", values.astype(dtype))


def spec(path="features.zarr"):
    return FeatureStore(path).identity


def test_one_range_serves_the_store_and_keeps_brightness_apart():
    write_scans("scans", (-1000, 0, 1000), np.int16)
    assert "--range -1000,1199" in invoke(*EXTRACT, "scans").stderr
    files = [Path(f"scans/{level}.tif").read_bytes() for level in (-1000, 0, 1000)]
    assert [round(pixels_of(file, spec()).mean(), -1) for file in files] == [10, 130, 240]
    write_scans("scans", (30000,), np.int16)
    assert "little contrast in 1 of the 1" in invoke(*EXTRACT, "scans").stderr
    assert spec().range == (-1000, 1199)
    assert "range: has -1000,1199" in refused(*EXTRACT, "scans", "--range", "0,1")


@pytest.mark.parametrize(("options", "span"), [((), [0, 4095]), (("--range", "-5,9e3"), [-5, 9e3])])
def test_a_store_of_ordinary_pictures_gets_its_range_later(options, span):
    write_pictures("images", 2)
    assert ok(*EXTRACT, "images")["range"] is None
    before = spec()
    write_scans("images", (0, 3800))
    assert ok(*EXTRACT, "images", *options)["range"] == span == list(spec().range)
    assert not mismatch(before, spec())
    assert ok("verify")["ok"]
    Image.fromarray(pixels_of(Path("images/3800.tif").read_bytes(), spec())).save("images/as.png")
    ok(*EXTRACT, "images")
    assert relative_error(*FeatureStore("features.zarr").read(["as.png", "3800.tif"])) < 0.01


def test_a_second_store_is_refused_with_the_range_that_mends_it():
    write_scans("old", (30000, 31000))
    write_scans("new", (30500,))
    ok(*EXTRACT, "old")
    ok(*EXTRACT, "new", "--features", "new.zarr")
    advised = mismatch(spec(), spec("new.zarr")).split("with ")[-1].split(", or")[0].split()
    assert advised[0] == "--range"
    ok(*EXTRACT, "new", "--features", "mended.zarr", *advised)
    assert not mismatch(spec(), spec("mended.zarr"))


def test_ask_sees_a_deep_picture_as_its_store_did():
    write_scans("scans", (30000, 30500, 31000))
    ok(*EXTRACT, "scans")
    for split in ("train.csv", "val.csv"):
        Path(split).write_text("image,question,answer\n30000.tif,which,a\n31000.tif,which,b\n")
    ok("train", "--epochs", 1, "--set", "word_vectors=none", "--set", "precision=fp32")
    run, scan = load_run("runs/default"), Path("scans/30500.tif")
    assert run.ask(scan, "which") == run.ask(picture_of(scan.read_bytes(), spec()), "which")
    assert run.ask(scan, "which") != run.ask(picture_of(scan.read_bytes()), "which")


@pytest.mark.parametrize("text", ["5", "9,1", "0,inf", "a,b", "nan,1"])
def test_a_range_that_is_none_is_refused(text):
    assert "--range 0,4095" in refused(*EXTRACT, ".", "--range", text)
