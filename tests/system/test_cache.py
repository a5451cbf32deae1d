import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from pipeline.errors import PipelineError
from pipeline.system import cache
from pipeline.system.cache import MATCHES, Cache


def filled(folder, name, when):
    made = Cache([folder], name)
    made.put([1], torch.ones(1, 500_000))
    os.utime(folder / f"{name}.sqlite", (when, when))
    return made


def test_idle_caches_of_other_vocabularies_go_oldest_first(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "IDLE_BYTES", 2_500_000)
    filled(tmp_path, "prior-blip", 1)
    in_use = filled(tmp_path, f"{MATCHES}-used", 2)
    for when, name in enumerate("adbc", 3):
        filled(tmp_path, f"{MATCHES}-{name}", when)
    Cache([tmp_path], f"{MATCHES}-new").make_room(1)
    left = {file.stem.partition("-")[2] for file in tmp_path.glob("*.sqlite")}
    assert left == {"blip", "used", "b", "c", "new"}
    in_use.put([2], torch.ones(1, 500_000))
    assert in_use.missing([1, 2, 3]) == [2]


def test_the_latest_idle_cache_stays_however_large(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "IDLE_BYTES", 1)
    for when, name in enumerate("ab", 1):
        filled(tmp_path, f"{MATCHES}-{name}", when)
    Cache([tmp_path], "prior-blip").make_room(1)
    assert [file.stem for file in tmp_path.glob(f"{MATCHES}*.sqlite")] == [f"{MATCHES}-b"]


@pytest.mark.parametrize("width", [384, 2305, 3000, 6000, 13_944])
def test_the_stated_disk_is_enough_and_near_the_truth(tmp_path, width):
    keys = [cache.key_of(str(number)) for number in range(600)]
    Cache([tmp_path], "rows").put(keys, torch.ones(len(keys), width))
    assert 0.7 < (tmp_path / "rows.sqlite").stat().st_size / cache.disk_bytes(600, width) < 1.01


def test_a_large_cache_is_announced_or_refused_before_it_is_filled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e9))
    made = Cache([tmp_path], f"{MATCHES}-a")
    made.make_room(10**6)
    assert not capsys.readouterr().err
    made.make_room(2 * 10**9)
    assert "about 2.00GB more, and 3.00GB is free" in capsys.readouterr().err
    with pytest.raises(PipelineError, match="Free some space"):
        made.make_room(4 * 10**9)
