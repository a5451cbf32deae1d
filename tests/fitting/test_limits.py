"""What keeps `fit` within its disk, memory and time on large data."""

import re
from pathlib import Path

import pytest

from pipeline.fitting.processes import affordable
from pipeline.system import cache
from pipeline.training import loop
from tests.support.project import invoke, ok, settings

pytestmark = pytest.mark.usefixtures("two_members")


@pytest.fixture
def fit(project, tiny):
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32, epochs=1)
    return ("fit", "--images", "images", "--weights", tiny["siglip"], *small)


def test_the_disk_is_stated_first_and_folds_leave_few_caches(fit, monkeypatch):
    monkeypatch.setattr(cache, "IDLE_BYTES", 0)
    said = invoke(*fit, "--folds", 3).stderr
    stated = re.search(r"up to ([\d.]+)MB of disk", said.partition("Extracting")[0])
    (store,) = Path("runs").glob("*.zarr")
    taken = sum(file.stat().st_size for file in store.glob("*/*"))
    assert 0 < taken <= float(stated[1]) * 1e6
    assert len([*store.glob("derived/matches-*.sqlite")]) == 3  # the run's and two folds'
    assert ok("eval", "--run", "runs/default/fold-1")["questions"] > 0  # its cache is made again


def test_a_member_chooses_its_epoch_on_so_many_questions_at_most(fit, monkeypatch):
    sizes, validation = [], loop.Validation

    def counted(split, examples, ranks):
        sizes.append((len(split), bool(examples.frozen.manifest.division.parts)))
        return validation(split, examples, ranks)

    monkeypatch.setattr(loop, "MEMBER_VALIDATION", 5)
    monkeypatch.setattr(loop, "Validation", counted)
    ok(*fit)
    assert {size for size, is_member in sizes if is_member} == {5}
    assert min(size for size, is_member in sizes if not is_member) > 5


def test_larger_data_gets_fewer_processes():
    counts = [affordable(5 * pictures, pictures) for pictures in (1_000, 7_000, 123_287, 10**6)]
    assert counts == [4, 2, 1, 0]
