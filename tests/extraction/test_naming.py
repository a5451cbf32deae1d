import os
import shutil
from pathlib import Path

import pytest

from pipeline import FeatureStore
from pipeline.pictures.sources import Reader, source_of
from pipeline.system.hashes import content_key
from tests.support.project import TINY, ok, picture, refused, write_pictures


def read_picture(origin, name):
    return Reader().read(source_of(origin, name))


def extract(folder):
    """The store's names, once each is seen to lead to its own content."""
    ok("extract", *TINY, "--images", folder)
    index = FeatureStore("features.zarr").index
    for name, entry in index.items():
        if Path(entry.origin, name).exists():
            assert content_key(read_picture(entry.origin, name)) == entry.key
    return set(index)


@pytest.fixture
def two_folders():
    write_pictures("train/images", 3)
    Path("val/images").mkdir(parents=True)
    for number in range(2):
        picture(50 + number).save(f"val/images/{number}.png")
    return extract("train/images") | {"val/images/0.png", "val/images/1.png"}


def test_clashing_names_grow_longer_and_stay_so(two_folders):
    assert extract("val/images") == two_folders
    picture(60).save("val/images/0.png")
    picture(61).save("val/images/7.png")
    assert extract("val/images") == extract("train/images") == two_folders | {"val/images/7.png"}
    picture(62).save("train/images/7.png")
    assert extract("train/images") == two_folders | {"val/images/7.png", "7.png"}


def test_longer_names_follow_a_project_that_moves(two_folders):
    extract("val/images")
    Path("moved").mkdir()
    for split in ("train", "val"):
        Path(split).rename(f"moved/{split}")
    assert extract("moved/val/images") == extract("moved/train/images") == two_folders


def test_a_folder_that_is_gone_is_not_replaced(two_folders):
    shutil.rmtree("train")
    assert extract("val/images") == two_folders


def test_a_picture_in_two_sets_has_a_name_in_each():
    write_pictures("train", 3)
    write_pictures("val", 3, first=2)
    assert extract("train") | {"val/2.png", "val/3.png", "val/4.png"} == extract("val")


def test_a_copy_adds_no_names_and_an_edited_copy_takes_none():
    write_pictures("images", 3)
    shutil.copytree("images", "copy")
    assert extract("images") == extract("copy")
    picture(9).save("copy/0.png")
    assert "Nothing was replaced" in refused("extract", *TINY, "--images", "copy")


def test_a_moved_picture_loses_its_name_and_a_deleted_one_keeps_it():
    write_pictures("images", 5)
    shutil.copy("images/4.png", "images/twin.png")
    extract("images")
    Path("images/sub").mkdir()
    Path("images/0.png").rename("images/renamed.png")
    Path("images/1.png").rename("images/sub/1.png")
    picture(9).save("images/sub/1.png")
    for name in ("2.png", "twin.png"):
        Path("images", name).unlink()
    assert extract("images") == {"renamed.png", "sub/1.png", "2.png", "3.png", "4.png", "twin.png"}


def test_a_folder_that_is_away_loses_only_the_names_that_moved_whole():
    write_pictures("images", 2)
    extract("images")
    Path("data").mkdir()
    Path("images").rename("data/images")
    Path("data/images/1.png").rename("data/images/sample.png")
    assert extract("data") == {"images/0.png", "1.png", "images/sample.png"}


def test_a_folder_whose_name_is_not_utf8():
    folder = os.fsdecode(b"caf\xe9")
    write_pictures(f"{folder}/{folder}", 1)
    store = f"{folder}/{folder}.zarr"
    for extracted in (1, 0):
        assert (
            ok("extract", *TINY, "--images", folder, "--features", store)["extracted"] == extracted
        )
    ((name, entry),) = FeatureStore(store).index.items()
    assert content_key(read_picture(entry.origin, name)) == entry.key
