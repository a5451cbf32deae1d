import errno
import json
import resource
import signal
from pathlib import Path

import pytest

from pipeline.system import files
from pipeline.training.loop import Trainer
from tests.support import crashes
from tests.support.project import TINY, ok, refused, spawn, write_pictures
from tests.training.test_training import same_weights


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    return crashes.prepare(tmp_path_factory.mktemp("crashes"))


@pytest.mark.parametrize("seed", [1, 2])
def test_a_killed_extraction_ends_with_the_same_store(victims, seed):
    assert crashes.check_extraction(victims[0], seed), "no signal landed before the end"


@pytest.mark.parametrize("seed", [1, 2])
def test_a_killed_training_ends_with_the_same_weights(victims, seed):
    assert crashes.check_training(victims[1], seed), "no signal landed before the end"


def test_an_interrupt_saves_within_the_epoch(project, monkeypatch):
    update = Trainer._update

    def interrupted(self, step):
        update(self, step)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", interrupted)
        assert "Stopped" in refused("train", "--epochs", 1)
    assert "Continuing from epoch 1, step 2" in spawn("train").stderr


@pytest.mark.parametrize("command", ["extract", "train"])
def test_a_disk_that_fills_at_each_write_in_turn(project, monkeypatch, command):
    arguments = {
        "extract": ("extract", "--images", "images", *TINY, "--features"),
        "train": ("train", "--epochs", 1, "--set", "scales=none", "--run"),
    }[command]
    sync, writes = files.sync, []

    def filling(path):
        if path.is_file():
            writes.append(path)
            if len(writes) == fatal:
                raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    monkeypatch.setattr(files, "sync", filling)
    fatal = 0
    ok(*arguments, "whole")
    assert len(writes) >= 8
    for fatal in range(1, len(writes) + 1):
        writes.clear()
        assert "disk is full" in refused(*arguments, fatal)
        ok(*arguments, fatal)
        if command == "train":
            assert same_weights(f"{fatal}/best.safetensors", "whole/best.safetensors")
        else:
            assert ok("verify", "--features", fatal)["images"] == 24


def test_a_shard_that_the_system_will_not_write():
    write_pictures("images", 300)
    arguments = ("extract", "--images", "images", *TINY, "--stage", 1, "--size", 64, "--json")
    small = 2_000_000  # room for the weights, and not for a shard

    done = spawn(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (small,) * 2)
    )
    assert done.returncode == 1
    assert "c.0.0.0" in done.stderr
    assert "Traceback" not in done.stderr
    again = json.loads(spawn(*arguments).stdout)
    # The short last shard may have been under way already, and fits.
    assert (again["extracted"], again["skipped"]) in [(300, 0), (256, 44)]
    assert json.loads(spawn("verify", "--json").stdout)["images"] == 300
    assert len(list(Path("features.zarr/features").glob("c.*"))) == 2
