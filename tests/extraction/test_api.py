import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pipeline import FeatureStore, PipelineError, extract
from pipeline.encoders.resnet.weights import load_weights
from pipeline.extraction import cluster
from tests.support.project import TINY, ok, picture, refused, write_pictures

SMALL = {"backbone": "resnet18", "weights": "random", "stage": 2, "size": 32}


def test_pictures_held_in_rows_are_extracted_once():
    rows = [{"image": picture(seed), "question": "Why?", "answer": "no"} for seed in range(3)]
    assert [extract(rows[:count], **SMALL)["extracted"] for count in (2, 3)] == [2, 1]
    store = FeatureStore("features.zarr")
    assert len(store) == 3
    store.check_current(store.images)
    with pytest.raises(PipelineError, match="hold no pictures"):
        extract([{"image": "a.png", "question": "Why?"}], **SMALL)


def test_it_returns_failures_and_leaves_the_process_alone(capsys, request):
    write_pictures("images", 9)
    Path("images/bad.png").write_text("no picture")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    before = dict(os.environ), torch.random.get_rng_state().tolist()
    result = extract(Path("images"), Path("a.zarr"), **SMALL)
    assert (result["extracted"], result["features"]) == (9, "a.zarr")
    assert [failure["image"] for failure in result["failed"]] == ["bad.png"]
    assert (dict(os.environ), torch.random.get_rng_state().tolist()) == before
    assert (torch.get_num_threads(), capsys.readouterr().out) == (2, "")


@pytest.mark.parametrize(
    "wrong",
    [{"stage": 5}, {"size": "64"}, {"precision": "half"}, {"backbone": "vgg"}, {"workers": 0}],
)
def test_keywords_are_checked_as_options_are(wrong):
    write_pictures("images", 1)
    with pytest.raises(PipelineError, match=next(iter(wrong))):
        extract("images", **SMALL | wrong)


def test_a_failed_first_attempt_binds_no_retry():
    write_pictures("images", 2)
    weights = load_weights("resnet18", "random")
    weights["conv1.weight"] *= 1e7  # beyond float16
    save_file(weights, "w.safetensors")
    command = ("extract", "--images", "images", *TINY, "--weights", "w.safetensors")
    assert "--storage uint8" in refused(*command, "--storage", "float16", "--precision", "fp32")
    assert ok(*command, "--size", 48)["extracted"] == 2


def test_like_makes_a_store_that_the_run_accepts(trained):
    like = ("extract", "--images", "images", "--features", "new.zarr", "--like", "runs/default")
    assert "--size would be ignored" in refused(*like, "--size", 32)
    assert (ok(*like)["extracted"], ok(*like)["extracted"]) == (24, 0)
    assert ok("eval", "--features", "new.zarr")["overall"] == ok("eval")["overall"]


def test_workers_of_one_machine_take_the_gpus_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    held, chosen = [], []
    for _ in range(4):
        cluster._slot.cache_clear()  # as in another process
        chosen.append(cluster.worker_device("auto", tmp_path))
        held.append(cluster._slot(tmp_path))
    assert chosen == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert cluster.worker_device("cuda:2", tmp_path) == "cuda:2"


def test_a_resnet_waits_for_no_library_that_it_does_not_need():
    write_pictures("images", 1)
    slow = "{'timm', 'open_clip', 'transformers', 'tifffile', 'distributed'}"
    program = (
        f"import sys; from pipeline import extract; extract('images', **{SMALL}); "
        f"print({slow} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
