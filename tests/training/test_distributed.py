import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipeline import FeatureStore
from tests.support.project import COMMAND, TINY, ok, relative_error, settings, write_pictures


def same_store(a, b):
    ours, theirs = FeatureStore(a, thorough=True), FeatureStore(b)
    names = theirs.images
    return ours.images == names and torch.equal(ours.read(names), theirs.read(names))


def test_two_workers_on_loopback_survive_a_kill_and_equal_one_process():
    write_pictures("images", 1500)
    arguments = ["extract", "--images", "images", *TINY, "--size", "64"]
    ok(*arguments, "--features", "alone.zarr")
    Path("images/bad.png").touch()
    process = subprocess.Popen(
        [*COMMAND, *arguments, "--workers", "2", "--json"], stdout=subprocess.PIPE
    )
    while not list(Path().glob("features.zarr/shards/*.parquet")):
        assert process.poll() is None
        time.sleep(0.005)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    workers = [p for p in family[1:] if p.net_connections()]
    assert len(workers) == 2
    workers[0].kill()
    result = json.loads(process.communicate(timeout=200)[0])
    assert (result["extracted"], [f["image"] for f in result["failed"]]) == (1500, ["bad.png"])
    assert same_store("features.zarr", "alone.zarr")


def test_a_running_scheduler(project):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    threads = torch.get_num_threads()
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **loopback) as cluster:
        where = ("--features", "shared.zarr", "--scheduler", cluster.scheduler_address)
        assert ok("extract", "--images", "images", *TINY, *where)["extracted"] == 24
    torch.set_num_threads(threads)
    assert same_store("shared.zarr", "features.zarr")


def torchrun(*arguments):
    from tests.store.test_object_storage import free_port

    address = ("--master-addr", "127.0.0.1", "--master-port", str(free_port()))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    done = subprocess.run(
        [
            *command,
            "--no-python",
            "--",
            *COMMAND,
            *map(str, arguments),
            "--device",
            "cpu",
            "--json",
        ],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)  # one object: only one rank prints


EXACT = settings(precision="fp32", dropout=0, word_dropout=0, feature_noise=0)


def test_two_ranks_have_the_gradients_of_one_process(project):
    """After one step, Adam's first moment is a tenth of the gradient. 15 images split 7 and 8."""
    arguments = ("train", "--epochs", 1, *EXACT, *settings(batch_size=45, group_size=3))
    one, two = (
        ok(*arguments, "--run", "one", "--device", "cpu"),
        torchrun(*arguments, "--run", "two"),
    )
    ours, theirs = (load_file(f"{run}/last.safetensors") for run in ("two", "one"))
    moments = [name for name in theirs if name.endswith("/exp_avg") and theirs[name].any()]
    assert len(moments) > 15
    assert max(relative_error(ours[name], theirs[name]) for name in moments) < 1e-3
    assert two["epochs"][0]["loss"] == pytest.approx(one["epochs"][0]["loss"], rel=1e-5)
    assert two["epochs"][0]["val_accuracy"] == ok("eval", "--run", "two")["overall"]


def test_a_rank_with_no_share_does_not_hang_and_finetune_resumes(project):
    """A batch is one image's three questions, so one of the two ranks always has nothing."""
    arguments = ("finetune", "--images", "images", *TINY, "--blocks", "2:2")
    arguments += (*EXACT, *settings(batch_size=3, group_size=3, model="relation", scales=3))
    alone = ok(*arguments, "--epochs", 2, "--run", "one", "--device", "cpu")["epochs"]
    first = torchrun(*arguments, "--epochs", 1)["epochs"]
    both = torchrun(*arguments, "--epochs", 2)["epochs"]
    assert both[:1] == first
    assert [e["loss"] for e in both] == pytest.approx([e["loss"] for e in alone], rel=0.02)
