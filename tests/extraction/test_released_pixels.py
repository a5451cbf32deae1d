import zipfile
from pathlib import Path

import pytest
from safetensors.torch import save_file

from pipeline import FeatureStore
from pipeline.encoders.resnet.weights import load_weights
from tests.released.test_released import NETWORK, RELEASED
from tests.support.project import ok, refused, relative_error


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("release", ["format-1", "format-2", "format-3"])
def test_zarr_adds_shards_to_a_store_that_a_release_wrote(release):
    import xarray

    with zipfile.ZipFile(RELEASED / f"{release}.zip") as archive:
        archive.extractall()
    before = FeatureStore("features.zarr")
    Path("images/again.png").write_bytes(Path("images/7.png").read_bytes() + b"\0")
    assert ok("extract", *NETWORK)["extracted"] == 1
    assert ok("verify")["images"] == 13
    after = FeatureStore("features.zarr")
    assert after.layout == before.layout
    assert after.read(before.images).equal(before.read(before.images))
    assert relative_error(*after.read(["again.png", "7.png"])) < 0.01
    codes = xarray.open_zarr("features.zarr", consolidated=False).features[-1].values
    assert (codes == after.read_coded(after.keys("again.png"))[0].codes[0].numpy()).all()


def test_an_old_run_gets_new_stores_with_its_own_pixels():
    with zipfile.ZipFile(RELEASED / "format-2.zip") as archive:
        archive.extractall()
    weights = load_weights("resnet18", "random") | FeatureStore("features.zarr").weights()
    save_file(weights, "w.safetensors")
    ok("extract", *NETWORK, "--features", "plain.zarr")
    ok("eval", "--features", "plain.zarr")  # its pictures are the same under both rules
    deep, score = ("--images", "deep", *NETWORK[2:]), ("eval", "--run", "runs/deep", "--features")
    ok("extract", *deep, "--features", "new.zarr")
    assert "--like RUN" in refused(*score, "new.zarr")
    ok("extract", "--images", "deep", "--like", "runs/deep", "--features", "like.zarr")
    ok(*score, "like.zarr")
    old, like = FeatureStore("deep.zarr"), FeatureStore("like.zarr")
    assert relative_error(like.read(old.images), old.read(old.images)) < 0.01
    Path("deep/again.png").write_bytes(Path("deep/1.png").read_bytes() + b"\0")
    assert ok("extract", *deep, "--features", "deep.zarr")["extracted"] == 1
    assert relative_error(*FeatureStore("deep.zarr").read(["again.png", "1.png"])) < 0.01
    assert "earlier release" in refused(
        "extract", *deep, "--features", "deep.zarr", "--range", "0,9"
    )
