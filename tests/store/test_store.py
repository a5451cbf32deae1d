import json
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from pipeline import FeatureStore, PipelineError
from pipeline.encoders.resnet.weights import load_weights
from pipeline.encoders.spec import Import
from pipeline.extraction import update
from pipeline.store import layout, writer
from pipeline.store.catalogue import Entry
from pipeline.store.coding import encode
from pipeline.store.folder import open_folder
from pipeline.store.writer import writing
from pipeline.system.files import locked
from tests.support.project import (
    TINY,
    invoke,
    ok,
    picture,
    refused,
    relative_error,
    spawn,
    write_pictures,
)

EXTRACT = ("extract", "--images", "images", *TINY)


def counts(*arguments):
    result = ok(*arguments)
    return result["extracted"], result["skipped"]


def everything(path="features.zarr"):
    store = FeatureStore.open(path)
    return store.read(store.images)


@pytest.fixture
def sharded(monkeypatch):
    """Ten images in three shards. Gives their features."""
    monkeypatch.setattr(layout, "MAX_SHARD_ROWS", 4)
    write_pictures("images", 10)
    ok(*EXTRACT)
    return everything()


def test_the_documented_way_to_read_with_zarr(sharded):
    group = zarr.open("features.zarr", mode="r")
    table = pq.read_table("features.zarr/index.parquet").join(
        pq.read_table("features.zarr/shards"), "key"
    )
    row = dict(zip(table["name"].to_pylist(), table["row"].to_pylist(), strict=True))["9.png"]
    low, step = group["ranges"][row]
    assert np.allclose(low + group["features"][row] * step, sharded[9], atol=1e-6)
    assert group["features"].shape == (10, 16, 128)


@settings(max_examples=15)
@given(
    lengths=st.lists(st.lists(st.integers(1, 5), max_size=6), min_size=1, max_size=3),
    storage=st.sampled_from(["uint8", "float16"]),
    scale=st.sampled_from([0, 1e-3, 1, 1e3]),
    seed=st.integers(0, 99),
)
def test_whatever_is_written_reads_back(tmp_path_factory, lengths, storage, scale, seed):
    path, written = tmp_path_factory.mktemp("store"), {}
    torch.manual_seed(seed)
    for visit in lengths:
        with writing(
            open_folder(path), layout.Layout(2, Import(3, 5, None, storage), 2, None)
        ) as adding:
            for length in visit:
                name = str(len(written))
                written[name] = torch.randn(length, 3) * scale
                adding.add([name], encode(written[name][None], storage))
                adding.name({name: Entry(name, "", "")})
    store = FeatureStore.open(path)
    assert set(store.images) == set(written)
    names = [*reversed(written), *written]
    for name, values in zip(names, store.read(names), strict=True):
        original = written[name]
        assert (values[: len(original)] - original).abs().max() <= original.abs().max() / 254
        assert not values[len(original) :].any()


def test_only_new_and_changed_images_are_computed(sharded):
    assert counts(*EXTRACT) == (0, 10)
    write_pictures("images", 1, first=10)
    picture(1).save("images/same.bmp")
    assert counts(*EXTRACT) == (2, 10)
    before = Path("images/same.bmp").stat()
    picture(2).save("images/same.bmp")  # same size, and its time put back
    os.utime("images/same.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(*EXTRACT) == (1, 11)
    assert (
        relative_error(FeatureStore.open("features.zarr").read(["same.bmp"])[0], sharded[2]) < 0.01
    )


def test_a_moved_folder_is_not_recomputed_and_can_still_be_edited(sharded):
    Path("images").rename("moved")
    picture(50).save("moved/3.png")
    assert counts("extract", "--images", "moved", *TINY) == (1, 9)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": flip,
}


@pytest.mark.parametrize("file", ["features/c.1.0.0", "ranges/c.1.0.0"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_never_read_is_named_and_is_mended(sharded, file, damage):
    opened_before = FeatureStore.open("features.zarr")
    DAMAGE[damage](Path("features.zarr", file))
    for store in (opened_before, FeatureStore.open("features.zarr")):
        with pytest.raises(PipelineError, match=file):
            store.read(opened_before.images)
    result = invoke("verify", "--json")
    assert result.exit_code == 1
    assert file in json.loads(result.stdout)["damaged"][0]
    assert counts(*EXTRACT) == (4, 6)
    assert ok("verify")["images"] == 10
    assert relative_error(everything(), sharded) < 0.01


def test_deep_damage_in_a_large_store_is_mended_as_verify_advises(sharded, monkeypatch):
    monkeypatch.setattr(writer, "HASHED_BYTES", 1)
    flip(Path("features.zarr/features/c.0.0.0"))
    os.utime("features.zarr/features/c.0.0.0", (0, 0))
    assert counts(*EXTRACT) == (0, 10)
    with pytest.raises(PipelineError) as refusal:
        everything()
    advice = json.loads(invoke("verify", "--json").stdout)["mend"]
    assert advice in str(refusal.value)
    assert "drop-damaged" not in invoke(*advice.split("`")[1].split()[1:]).stdout
    assert counts(*EXTRACT) == (4, 6)
    assert ok("verify")["ok"]


def test_a_changed_description_is_noticed_and_mended(sharded):
    group = Path("features.zarr/zarr.json")
    text = group.read_text()
    for old, new in (('"size": 32', '"size": 64'), ('"format": 3', '"format": 1'), ("}", "")):
        assert old in text
        group.write_text(text.replace(old, new))
        with pytest.raises(PipelineError, match=r"zarr\.json is missing, changed"):
            everything()
        assert "zarr.json" in invoke("verify").stdout
        assert counts(*EXTRACT) == (0, 10)
        assert group.read_text() == text


OTHERS = [layout.INDEX, layout.WEIGHTS, layout.GROUP, layout.GROUP_COPY, "features/zarr.json"]


@pytest.mark.parametrize("file", [*OTHERS, "shards/00000001.parquet"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_the_other_files_are_mended_too(sharded, file, damage):
    DAMAGE[damage](Path("features.zarr", file))
    assert invoke("verify").exit_code == 1
    assert counts(*EXTRACT)[0] == (4 if "shards" in file else 0)
    assert ok("verify")["ok"]


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil lists no maps there")
def test_damaged_weights_are_no_longer_mapped_when_they_are_replaced(sharded, monkeypatch):
    """Windows cannot replace a mapped file."""
    flip(path := Path("features.zarr", layout.WEIGHTS).absolute())
    mapped, save = [], update.save_tensors

    def saving(*arguments):
        mapped.append(str(path) in {one.path for one in psutil.Process().memory_maps()})
        save(*arguments)

    monkeypatch.setattr(update, "save_tensors", saving)
    assert counts(*EXTRACT) == (0, 10)
    assert mapped == [False]


def test_other_settings_and_second_writers_are_refused(sharded):
    assert "size: has 32, asked for 64" in refused(*EXTRACT, "--size", 64)
    with locked(Path("features.zarr")):
        assert "Another command" in spawn(*EXTRACT).stderr
        assert torch.equal(everything(), sharded)  # readers need no lock
    assert "not a feature store" in refused(*EXTRACT, "--features", "images")


def test_a_newer_format_is_refused(sharded):
    group = Path("features.zarr/zarr.json")
    group.write_text(group.read_text().replace('"format": 3', '"format": 4'))
    assert "Upgrade" in refused("verify")


def test_weights_from_a_file():
    write_pictures("images", 2)
    weights = load_weights("resnet18", "random")
    save_file(weights, "w.safetensors")
    assert counts(*EXTRACT, "--weights", "w.safetensors") == (2, 0)
    assert counts(*EXTRACT) == (0, 2)  # the values are the identity, not their source
    detector = {f"model.backbone.{name}": value for name, value in weights.items()}
    save_file(detector | {"model.head.weight": torch.ones(1)}, "detector.safetensors")
    assert counts(*EXTRACT, "--weights", "detector.safetensors") == (0, 2)
    message = refused(*EXTRACT, "--weights", "w.safetensors", "--backbone", "resnet50")
    assert "--backbone resnet18" in message
    torch.save(weights, "w.pth")
    assert "never loaded" in refused(*EXTRACT, "--weights", "w.pth")
    weights["bn1.bias"][0] = torch.nan
    save_file(weights, "w.safetensors")
    assert "weights: has" in refused(*EXTRACT, "--weights", "w.safetensors")
    assert "not finite" in refused(*EXTRACT, "--weights", "w.safetensors", "--features", "nan.zarr")
    assert not FeatureStore.open("nan.zarr").images


def test_no_network_and_no_cache_is_one_message(tmp_path, monkeypatch):
    write_pictures("images", 1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    message = refused("extract", "--images", "images")
    assert "HF_HUB_OFFLINE" in message
    assert "folder to --weights" in message
