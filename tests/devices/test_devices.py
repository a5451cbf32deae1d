"""Runs commands.py on each device that there is, and on a pretend one of each kind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

COMMANDS = Path(__file__).with_name("commands.py")
# Both pretend devices catch a tensor on the wrong one, so each leaves some models to the other.
LEFT_OUT = {
    "pretend-cuda": "test_train and (clip or dinov2 or siglip or blip or resnet) or gamma",
    "pretend-mps": "test_train and (own or only or summary or updown) or none or report",
}


def real(name, available):
    return pytest.param(name, marks=pytest.mark.skipif(not available, reason="needs a GPU"))


@pytest.mark.parametrize(
    "device",
    [
        "pretend-cuda",
        "pretend-mps",
        real("cuda", torch.cuda.is_available()),
        real("mps", torch.backends.mps.is_available()),
    ],
)
def test_every_command_on_every_kind_of_model(device, tmp_path):
    chosen = ["--basetemp", tmp_path / "inner"]
    chosen += ["-k", f"not ({LEFT_OUT[device]})"] if device in LEFT_OUT else []
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", COMMANDS, *chosen],
        cwd=COMMANDS.parents[2],
        env=os.environ | {"TEST_DEVICE": device},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2_000:]
