from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pipeline import PipelineError
from pipeline.system.tensors import (
    TYPES,
    checked_tensors,
    load_tensors,
    quick_hash,
    save_tensors,
    serialize,
    tensors_hash,
)

SPECS = st.tuples(st.sampled_from(list(TYPES)), st.lists(st.integers(0, 3), max_size=3))


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(
        ours[k].dtype == theirs[k].dtype and torch.equal(ours[k].double(), theirs[k].double())
        for k in ours
    )


@given(specs=st.dictionaries(st.text('aé."/', min_size=1), SPECS, max_size=4), note=st.text())
def test_the_library_reads_what_is_saved(tmp_path_factory, specs, note):
    path = tmp_path_factory.mktemp("tensors") / "t.safetensors"
    torch.manual_seed(0)
    tensors = {
        name: (torch.rand(shape) * 100).to(dtype).permute(tuple(reversed(range(len(shape)))))
        for name, (dtype, shape) in specs.items()
    }
    save_tensors(path, tensors, note)
    assert same(load_file(path), tensors)
    assert load_tensors(path, "")[1] == note
    assert path.read_bytes() == serialize(tensors, note)


def test_no_flipped_bit_changes_what_is_loaded():
    path, tensors = Path("t.safetensors"), {"a": torch.rand(2, 3), "b": torch.arange(4)}
    content = serialize(tensors, "epoch 3")
    refusals = 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            loaded, note = load_tensors(path, "Restore it.")
        except PipelineError as error:
            refusals += "Restore it." in str(error)
        else:  # the checksum's own label was hit
            assert same(loaded, tensors)
            assert note == "epoch 3"
    assert refusals > 0.9 * len(content)


@pytest.mark.parametrize("hashed", [quick_hash, tensors_hash])
def test_frozen_weights_are_checked_against_either_hash(hashed):
    path, tensors = Path("t.safetensors"), {"a": torch.rand(2, 3).bfloat16()}
    save_file(tensors, path)
    for source in (path, path.read_bytes):
        assert same(checked_tensors(source, hashed(tensors), "It", ""), tensors)
        with pytest.raises(PipelineError, match="fails its checksum"):
            checked_tensors(source, hashed({"a": tensors["a"].T}), "It", "")
    with pytest.raises(PipelineError, match="missing"):
        checked_tensors(Path("gone"), hashed(tensors), "It", "")
