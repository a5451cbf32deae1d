import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest

from tests.support.browser import chromium
from tests.support.checkpoints import MAKERS, make_sentence_encoder
from tests.support.project import SMALL, TINY, ok, settings

OWN = settings(model="examples.stacked_attention:StackedAttention", word_vectors="none")
TUNING = ("finetune", "--images", "images", *TINY, "--blocks", "2:2", "--set", "word_vectors=none")
COMMANDS = {
    "relation": ("train", *SMALL, *settings(learning_rate=0.003, warmup_steps=0), "--epochs", 6),
    "blind": ("train", *SMALL, *settings(image="false"), "--epochs", 1),
    "own": ("train", *OWN, "--set", "model.width=16", "--epochs", 1),
    "tuned": (*TUNING, "--epochs", 1),
    "modulated": (*TUNING, *settings(modulation="gamma"), "--epochs", 1),
}


def _light(family):
    if not Path("sentences").exists():
        make_sentence_encoder(Path("sentences"))
    MAKERS[family](Path(family))
    store = ("--features", f"{family}.zarr")
    exact = ("--precision", "fp32")  # so that no tie turns with the size of a batch
    ok("extract", "--images", "images", "--weights", Path(family).absolute(), *store, *exact)
    light = settings(sentence_encoder=Path("sentences").absolute(), classifier_width=32)
    return ("train", *store, *light, "--epochs", 1)


@pytest.fixture(scope="session")
def run_of(extracted_once, tmp_path_factory):
    """The folder of a small run of some kind, in a project of its own. Change neither."""
    folder = tmp_path_factory.mktemp("kinds")
    shutil.copytree(extracted_once, folder, dirs_exist_ok=True)

    @cache
    def made(kind):
        with chdir(folder):
            ok(*(COMMANDS.get(kind) or _light(kind)), "--run", f"runs/{kind}")
        return folder / "runs" / kind

    return made


@pytest.fixture
def small(project, run_of):
    """As `project`, with a small runs/default."""
    shutil.copytree(run_of("relation"), "runs/default")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started
