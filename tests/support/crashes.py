"""Real kills at random moments. `python -m tests.support.crashes 50` runs that many seeds."""

import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from pipeline import FeatureStore
from tests.support.project import COMMAND, SMALL, TINY, spawn, write_pictures, write_project

SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
EXTRACT = ("extract", "--images", "many", *TINY, "--size", 64, "--features")
TRAIN = ("train", *SMALL, "--epochs", 3, "--set", "checkpoint_seconds=0.1", "--run")
IMAGES = 800


class Victim:
    """One command, first run unbroken, then killed and continued."""

    def __init__(self, folder, arguments):
        self.folder, self.arguments = folder, arguments
        self.whole = folder / f"whole-{arguments[0]}"
        process = self._start(self.whole)
        began = time.monotonic()
        for line in process.stderr:
            if line.startswith("Next"):
                self.seconds = time.monotonic() - began
        assert process.wait() == 0

    def _start(self, target):
        """Return once the command has begun to write."""
        command = [*COMMAND, *map(str, self.arguments), target]
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        while not target.exists() and process.poll() is None:
            time.sleep(0.005)
        return process

    def kill_and_continue(self, seed):
        """Return the finished output, and whether the signal came before the command's end."""
        target, number = self.folder / f"{self.arguments[0]}-{seed}", SIGNALS[seed % len(SIGNALS)]
        delay = random.Random(seed).uniform(0, 0.9 * self.seconds)
        for _ in range(4):  # the machine may have been slower when the whole command was timed
            shutil.rmtree(target, ignore_errors=True)
            process = self._start(target)
            time.sleep(delay)
            process.send_signal(number)
            messages = process.communicate(timeout=60)[1]
            assert "Traceback" not in messages, messages
            if hit := "Next" not in messages and process.returncode in (-number, 128 + number):
                break
            delay /= 2
        finished = {path: path.stat().st_mtime_ns for path in target.glob("shards/*.parquet")}
        done = spawn(*self.arguments, target, cwd=self.folder)
        assert done.returncode == 0, done.stderr
        assert all(path.stat().st_mtime_ns == written for path, written in finished.items())
        assert not list(target.rglob(".*partial")) + list(target.glob(".tmp*"))
        return target, hit


def prepare(folder):
    write_project(folder)
    write_pictures(folder / "many", IMAGES)
    assert spawn("extract", "--images", "images", *TINY, cwd=folder).returncode == 0
    return Victim(folder, EXTRACT), Victim(folder, TRAIN)


def check_extraction(victim, seed):
    target, hit = victim.kill_and_continue(seed)
    mended, whole = FeatureStore(target, thorough=True), FeatureStore(victim.whole)
    assert len(mended.images) == IMAGES
    assert torch.equal(mended.read(whole.images), whole.read(whole.images))
    return hit


def check_training(victim, seed):
    target, hit = victim.kill_and_continue(seed)
    for name in ("last.safetensors", "best.safetensors"):
        ours, whole = load_file(target / name), load_file(victim.whole / name)
        assert all(torch.equal(ours[key], whole[key]) for key in whole)
    assert len((target / "metrics.jsonl").read_text().splitlines()) == 3
    return hit


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for victim, check in zip(
            prepare(Path(scratch)), (check_extraction, check_training), strict=True
        ):
            hits = [check(victim, seed) for seed in range(int(sys.argv[1]))]
            print(f"{victim.arguments[0]}: {len(hits)} identical, {sum(hits)} stopped mid-command")
