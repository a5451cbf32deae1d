import os
import shutil
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import pipeline.fitting.checks  # noqa: F401 (it must read PARTS before any test patches that)
from tests.support import checkpoints
from tests.support.project import SHARED, TINY, ok, write_project

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


# What a CI machine may lack. It installs all else, so there any other skip is a failure.
MAY_BE_SKIPPED = ("needs ../shared", "needs a GPU", "needs VNNI")


# These have few tests that take long. Started last, they would leave the other cores idle.
FIRST = ("test_devices.py", "test_demo.py", "test_scenes.py", "test_sequences.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = str(report.longrepr[2])
        if not any(allowed in reason for allowed in MAY_BE_SKIPPED):
            report.outcome, report.longrepr = "failed", f"An unexpected skip in CI: {reason}"
    return report


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_heartbeat():
    """What a command prints must not depend on how busy the machine is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.system.console.QUIET_SECONDS", 3600)
        yield


@pytest.fixture(scope="module")
def two_members():
    """`fit` then takes half as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fitting.candidates.PARTS", 2)
        yield


@pytest.fixture
def float32(monkeypatch):
    """A processor without bfloat16, on which every run computes in float32."""
    for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, name, lambda: False)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(scope="session")
def extracted_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extracted")
    write_project(folder)
    ok("extract", "--images", folder / "images", "--features", folder / "features.zarr", *TINY)
    return folder


@pytest.fixture
def project(extracted_once, tmp_path):
    """The current folder, with images, questions and their store."""
    shutil.copytree(extracted_once, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(scope="session")
def trained_once(extracted_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(extracted_once, folder, dirs_exist_ok=True)
    store, run = folder / "features.zarr", folder / "runs" / "default"
    ok("train", "--data", folder, "--features", store, "--run", run, "--epochs", 6)
    return folder


@pytest.fixture
def trained(trained_once, tmp_path):
    """As `project`, with runs/default trained for six epochs."""
    shutil.copytree(trained_once, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny random checkpoints, by family."""
    folder = tmp_path_factory.mktemp("checkpoints")
    made = {name: folder / name for name in ("siglip", "blip", "dinov2", "sentence_encoder")}
    for name, path in made.items():
        getattr(checkpoints, f"make_{name}")(path)
    return made
