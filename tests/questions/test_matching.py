import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions.matching import ImageMatcher

NAMES = [
    "cats/1.jpg",
    "dogs/1.jpg",
    "dogs/Rex.v2.PNG",
    "val2014/COCO_val2014_000000000042.jpg",
    "cafe\u0301.jpg",
    "007.png",
    *(f"scene{n}/rgb.png" for n in range(20)),
]
MATCHER = ImageMatcher({name: (name, "/data/images") for name in NAMES})


@pytest.mark.parametrize(
    ("reference", "position"),
    [
        ("dogs/1.jpg", 1),
        ("./dogs\\1.JPG", 1),
        ("dogs/1", 1),
        ("images/cats/1.jpg", 0),
        ("C:\\photos\\cats\\1.jpg", 0),
        ("rex.v2.png", 2),
        ("Rex.v2", 2),
        ("42", 3),
        ("COCO_train2014_000000000042", 3),
        ("café", 4),
        ("/elsewhere/images/007.png", 5),
        ("7", 5),
        ("scene3/rgb", 9),
        ("cats/Rex.v2.PNG", None),
        ("birds/007.png", None),
        ("43", None),
    ],
)
def test_ways_to_name_an_image(reference, position):
    assert MATCHER.match(reference) == (None if position is None else NAMES[position])


@pytest.mark.parametrize("reference", ["1.jpg", "1"])
def test_an_ambiguous_name_lists_its_candidates(reference):
    with pytest.raises(PipelineError, match=r"cats/1\.jpg, .*dogs/1\.jpg"):
        MATCHER.match(reference)
    assert ImageMatcher(dict.fromkeys(NAMES[:2], ("same", "/"))).match(reference)


def matcher_of(origin, *names):
    return ImageMatcher({name: (name, str(origin)) for name in names})


@pytest.mark.parametrize(
    ("origin", "name", "reference", "matches"),
    [
        ("/p/train/images", "0.png", "train/images/0.png", True),
        ("/p/train/images", "0.png", "val/images/0.png", False),
        ("/p/train/images", "0.png", "/home/bo/q/train/images/0.png", True),
        ("/p/train/images", "0.png", "/home/bo/q/val/images/0.png", False),
        ("/p/north/images", "0.png", "south/images/0.png", False),
        ("/p/images", "0.png", "D:\\work\\images\\0.png", True),
        ("/p/images", "0.png", "../images/0.png", True),
        ("/p/images", "0.png", "0.jpg", False),
        ("/p/images", "a b.png", "https://example.org/x/a%20b.png?size=2#top", True),
        ("/p/images", "pets/a.png", "https://example.org/x/a.png", True),
        ("/p/images", "train/a.png", "https://example.org/val/a.png", False),
        ("/p/images", "42.jpg", "COCO_val2014_000000000042", False),
        ("/p/images", "42.jpg", "000000000042.jpg", False),
        ("/p/images", "7.png", "007", False),
        ("/p/images", "a/202401011230.jpg", "b/202401011230.jpg", False),
        ("/p/images", "a/000000000001.jpg", "b/000000000001.jpg", False),
        ("/p/coco", "val2017/000000000042.jpg", "COCO_val2014_000000000042", True),
        ("/p/coco", "COCO_val2014_000000000042.jpg", "coco/train2017/000000000042.jpg", True),
        ("/p/a", "abstract_v002_val2015_000000000042.png", "COCO_val2014_000000000042", False),
        ("/p/a", "abstract_v002_val2015_000000000042.png", "42", True),
        ("/p/boxes.tsv", "9", "9", True),
        ("/p/boxes.tsv", "9", "images/9.png", True),
        ("/p/boxes.tsv", "9", "val2014/COCO_val2014_000000000009.jpg", True),
        ("/p/boxes.tsv", "COCO_val2014_000000000009", "9", True),
        ("/p/boxes.tsv", "n12", "n12.jpg", True),
        ("/p/grid.h5", "dogs/1.jpg", "images/dogs/1.jpg", True),
        ("/p/grid.h5", "dogs/1.jpg", "cats/1.jpg", False),
        ("/p/data", "train.parquet#3", "content:train.parquet#3", True),
        ("/p/data", "train.parquet#3", "content:0123", False),
    ],
)
def test_a_name_matches_unless_it_contradicts_the_index(origin, name, reference, matches):
    assert matcher_of(origin, name).match(reference) == (name if matches else None)


def test_two_folders_with_the_same_names():
    both = ImageMatcher({"0.png": ("a", "/p/train/images"), "val/images/0.png": ("b", "/p")})
    assert both.match("train/images/0.png") == both.match("0", "train") == "0.png"
    assert both.match("val/images/0.png", "train") == both.match("0.png", "val") != "0.png"
    for split in (None, "test"):
        with pytest.raises(PipelineError, match="ambiguous"):
            both.match("0.png", split)
    assert matcher_of("/p", "0.png", "old/0.png").match("0.png") == "0.png"


def test_exact_letter_case_wins():
    matcher = matcher_of("/p", "a.png", "A.png")
    assert [matcher.match(name) for name in ("a.png", "A.png", "A")] == ["a.png", "A.png", "A.png"]


def test_another_file_at_hand_is_not_taken_for_the_stored_one(tmp_path):
    for folder, content in {"train": "a", "test": "b", "north": "c", "copy": "a"}.items():
        Path(folder, "images").mkdir(parents=True)
        Path(folder, "images/0.png").write_text(content)
    matcher = matcher_of(tmp_path / "train/images", "0.png")
    assert matcher.match("0", "test") is None
    assert matcher.match("0", "val") == matcher.match("train/images/0.png", "test") == "0.png"
    assert matcher.match(str(tmp_path / "north/images/0.png")) is None
    assert matcher.match("/elsewhere/north/images/0.png") is None
    assert matcher.match(str(tmp_path / "copy/images/0.png")) == "0.png"


def test_a_project_that_has_moved_still_matches(tmp_path):
    Path("images").mkdir()
    Path("images/0.png").write_text("a")
    matcher = matcher_of("/gone/project/images", "0.png")
    assert matcher.match(str(tmp_path / "images/0.png")) == matcher.match("images/0.png") == "0.png"
    assert matcher_of(tmp_path / "images", "0.png").match("dataset/images/0.png") == "0.png"


@given(
    st.sampled_from(["", "./", "images/", "/data/images/", "C:/mine/images/", "http://a.org/"]),
    st.sampled_from([str, str.upper, lambda name: name[:-4]]),
    st.integers(0, 19),
)
def test_respelling_a_name_finds_the_same_picture(before, respell, number):
    name = f"scene{number}/rgb.png"
    assert MATCHER.match(before + respell(name)) == name


def test_matching_takes_time_in_proportion_to_the_names():
    def seconds(count):
        names = [f"patient{n}/study1/view1.png" for n in range(count)]
        start, matcher = time.process_time(), matcher_of("/p/xray", *names)
        assert [matcher.match(f"xray/{name}") for name in names] == names
        assert not any(matcher.match(f"other{name}") for name in names)
        return time.process_time() - start

    assert seconds(8000) < 24 * max(seconds(1000), 0.02)  # quadratic would be 64


@pytest.mark.parametrize("inside", ["", "my_test_run", "elsewhere"])
@pytest.mark.parametrize("other", ["train_two", "my_train_run"])
def test_a_projects_name_is_no_split(tmp_path, monkeypatch, inside, other):
    for folder in ("my_test_run", other, "elsewhere"):
        Path(folder, "images").mkdir(parents=True)
        Path(folder, "images/0.png").write_text(folder)
    monkeypatch.chdir(tmp_path / inside)
    are_splits = (inside, other) == ("", "my_train_run")
    found = matcher_of(tmp_path / "my_test_run/images", "0.png").match("0.png", "train")
    assert found == (None if are_splits else "0.png")
