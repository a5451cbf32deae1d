"""Stores, runs and packs on each pretrained encoder, as released. Never make the archives again.

They are of tiny random networks. The runs' large tensors repeat after 97 values, so that they
compress well, and last.safetensors is left out. expected.json holds what that release read and
answered, in float32.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import pipeline
from tests.support.project import ok

OLD, NEW = "format-3-pretrained", "format-4"  # store 2, run 3, pack 1; store 3, run 4, pack 2
LATEST = "format-5"  # store 3, run 5, pack 3
STORES = {
    OLD: ("siglip", "clip", "dinov2", "registers", "blip-vqa", "larger"),
    NEW: ("siglip", "dinov2", "blip-vqa", "timm", "open_clip"),
    LATEST: ("siglip",),
}
PACKS = ("siglip.vqa", "relation.vqa", "fit.vqa")
OTHERS = {OLD: ("runs/relation", "fit/run", *PACKS), NEW: ("fit/run", "fit.vqa")}
OTHERS[LATEST] = ("fit/run", "fit.vqa", "small.vqa")
EACH_STORE = [(archive, name) for archive, names in STORES.items() for name in names]
EACH_MODEL = [(archive, f"runs/{name}") for archive, name in EACH_STORE]
EACH_MODEL += [(archive, path) for archive, paths in OTHERS.items() for path in paths]


@pytest.fixture
def expected(request, float32):
    with tarfile.open(Path(__file__).with_name(f"{getattr(request, 'param', OLD)}.tar.xz")) as file:
        file.extractall(filter="data")
    shutil.rmtree("checkpoints", ignore_errors=True)
    return json.loads(Path("expected.json").read_text())


def check_answers(expected, path, frozen_as):
    model = pipeline.load_run(path, device="cpu")
    for (image, question, choices), frozen in zip(
        expected["asked"], expected["answers"][frozen_as], strict=True
    ):
        answers = model.ask(image, question, 3, choices)
        assert answers == [pytest.approx(answer, abs=1e-4) for answer in frozen]


@pytest.mark.parametrize(("expected", "run"), EACH_MODEL, indirect=["expected"])
def test_it_answers_alone_as_it_did(expected, run):
    for other in [*Path().rglob("*.zarr")]:
        shutil.rmtree(other)
    check_answers(expected, run, run)


@pytest.mark.parametrize(("expected", "name"), EACH_STORE, indirect=["expected"])
def test_a_store_opens_whole_and_what_is_added_matches(expected, name):
    store = f"{name}.zarr"
    frozen = torch.tensor(expected["features"][store])
    torch.testing.assert_close(
        pipeline.FeatureStore(store).read(["0.png", "7.png"]).mean(2), frozen
    )
    # The same pixels in another file.
    Path("images/again.png").write_bytes(Path("images/7.png").read_bytes() + b"\0")
    added = ok("extract", "--images", "images", "--features", store, "--like", f"runs/{name}")
    assert (added["extracted"], added["skipped"]) == (1, 12)
    old, new = pipeline.FeatureStore(store).read(["7.png", "again.png"])
    assert (old - new).norm() < 1e-3 * old.norm()  # a code may fall on the other side of a step
    assert ok("eval", "--run", f"runs/{name}")["questions"] == 18


@pytest.mark.parametrize("expected", [LATEST], indirect=True)
def test_it_keeps_its_held_out_score_its_card_and_what_it_finds_familiar(expected):
    assert ok("eval", "--run", "fit/run")["overall"] == expected["val"]
    assert ok("info", "--run", "small.vqa").items() >= expected["info"].items()
    for model in map(pipeline.load_run, ("fit/run", "small.vqa")):
        rows = model.predict("images/9.png", ["What color is it?", "zxq vvk"])
        assert ["question" in (row["unfamiliar"] or "") for row in rows] == [False, True]


@pytest.mark.parametrize("run", ["runs/siglip", "fit/run"])
def test_a_new_pack_of_an_old_run_has_the_runs_probabilities(expected, run):
    ok("pack", "--run", run, "--output", "new.vqa", "--new-choices")
    check_answers(expected, "new.vqa", run)
    ok("pack", "--run", run, "--output", "small.vqa")  # whose encoder is renamed on the way
    asked = ("ask", "images/0.png", "What color is it?", "--run")
    assert ok(*asked, "small.vqa") == ok(*asked, "new.vqa")


@pytest.mark.parametrize("pack", PACKS)
def test_a_pack_that_lost_its_words_says_so_each_time(expected, pack, capsys):
    for _ in range(2):
        pipeline.load_run(pack)
        assert ("pipeline pack" in capsys.readouterr().err) == (pack != "relation.vqa")
