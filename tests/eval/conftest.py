import shutil
from contextlib import chdir

import pytest

from tests.support.browser import chromium
from tests.support.project import SMALL, ok, settings


@pytest.fixture(scope="session")
def small_once(extracted_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    shutil.copytree(extracted_once, folder, dirs_exist_ok=True)
    with chdir(folder):
        ok("train", *SMALL, *settings(learning_rate=0.003, warmup_steps=0), "--epochs", 6)
    return folder / "runs"


@pytest.fixture
def small(project, small_once):
    """As `project`, with a small runs/default."""
    shutil.copytree(small_once, "runs")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started
