"""Release 0.3.0's stores beside their checkpoints. tests/released has their runs' probabilities."""

import shutil
import tarfile
from pathlib import Path

import pytest

from pipeline import FeatureStore
from tests.support.checkpoints import make_siglip
from tests.support.project import ok, refused

ARCHIVE = Path(__file__).parents[1] / "released" / "format-3-pretrained.tar.xz"


@pytest.fixture(autouse=True)
def released(float32):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")


def extract(name, *options):
    return ("extract", "--images", "images", "--features", f"{name}.zarr", *options)


@pytest.mark.parametrize("name", ["siglip", "clip", "registers", "blip-vqa", "larger"])
def test_a_store_knows_its_checkpoint_under_another_name(name):
    before = FeatureStore(f"{name}.zarr").identity
    shutil.move(before.weights_source, "moved")
    Path("images/again.png").write_bytes(Path("images/7.png").read_bytes() + b"\0")
    added = ok(*extract(name, "--weights", "moved"))
    assert (added["extracted"], added["skipped"]) == (1, 12)
    assert FeatureStore(f"{name}.zarr").identity == before


def test_other_weights_are_refused():
    assert "weights: has" in refused(*extract("siglip", "--weights", make_siglip(Path("other"), 5)))


def test_lost_weights_are_mended_from_a_run():
    Path("siglip.zarr/backbone.safetensors").unlink()
    assert "--like" in refused(*extract("siglip", "--backbone", "siglip"))
    ok(*extract("siglip", "--like", "runs/siglip"))
    assert ok("verify", "--features", "siglip.zarr")["ok"]
