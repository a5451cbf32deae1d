"""What a pack leaves out to be small, and what it keeps of its training pictures."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.data import sketch
from pipeline.data.provenance import column_hashes
from pipeline.runs.folder import TEXT, SavedModel
from pipeline.runs.pack import read_pack
from pipeline.system.compression import compress, decompress
from pipeline.system.tensors import TYPES, quick_hash
from tests.support import checkpoints
from tests.support.kinds import train_kind
from tests.support.project import SMALL, TINY, ok, refused, write_project
from tests.support.server import send, serving

ASK = ("ask", "images/0.png", "What color is it?", "--run")


@given(st.sampled_from(list(TYPES)), st.lists(st.integers(0, 5), max_size=3), st.integers(0, 99))
def test_compression_keeps_every_bit_and_equal_tensors_once(dtype, shape, seed):
    size = int(np.prod(shape)) * dtype.itemsize
    noise = np.random.default_rng(seed).integers(0, 2 if dtype == torch.bool else 256, size + 8)
    tensor = torch.tensor(noise, dtype=torch.uint8)[:size].view(dtype).view(shape)
    tensors = {"a": tensor, "b": tensor.clone()}
    frames, index = compress(tensors)
    assert len(frames) == 1
    assert quick_hash(decompress(frames, index)) == quick_hash(tensors)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_without_its_text_tower_a_pack_answers_alike_or_refuses(tmp_path, tiny, family):
    write_project(tmp_path, 12)
    weights = getattr(checkpoints, f"make_{family}")(tmp_path / family)
    run = train_kind("siglip-summary", tiny | {"siglip": weights})
    ok("pack", "--run", run, "--output", "model.vqa")
    assert set(read_pack(Path("model.vqa")).first.tensors(TEXT)[0]) <= {"visual_projection.weight"}
    for choices in ((), ("--choices", "RED,blue")):
        assert ok(*ASK, "model.vqa", *choices) == ok(*ASK, run, *choices)

    new = ("--choices", "red,teal")
    assert "'teal'. For others, make it with `pipeline pack --new-choices`" in refused(
        *ASK, "model.vqa", *new
    )
    rows = pipeline.load_run("model.vqa").predict(ASK[1], [ASK[2]] * 2, [["red", "teal"], []])
    assert [bool(row["error"]) for row in rows] == [True, False]
    with serving("model.vqa") as port:
        asked = {"image": Path(ASK[1]), "question": ASK[2], "choices": ["red", "teal"]}
        status, reply = send(port, **asked)
    assert (status, reply["error"]) == (400, rows[0]["error"])
    ok("pack", "--run", run, "--output", "model.vqa", "--new-choices")
    assert ok(*ASK, "model.vqa", *new) == ok(*ASK, run, *new)


def test_a_model_of_multiple_choice_keeps_its_text_tower(tmp_path, tiny):
    write_project(tmp_path, 12)
    for table in tmp_path.glob("*.csv"):
        header, *rows = table.read_text().splitlines()
        lines = [f'{row},"red,green,blue,yes,no"' for row in rows]
        table.write_text("\n".join([f"{header},choices", *lines]))
    run, new = train_kind("siglip-summary", tiny), ("--choices", "red,teal")
    ok("pack", "--run", run, "--output", "model.vqa")
    assert ok(*ASK, "model.vqa", *new) == ok(*ASK, run, *new)


class TrainedOn:
    def __init__(self, keys):
        self.hashes = torch.from_numpy(column_hashes(pa.chunked_array([keys])).view("<i8"))

    def tensors(self, name):
        return {"images": self.hashes}, ""


@pytest.mark.parametrize("count", [500, 20_000])
def test_the_sketch_shows_a_set_and_no_single_picture(count):
    seen, others = ([f"{kind}{n}" for n in range(count)] for kind in ("seen", "other"))
    made = sketch.sketch_of(SavedModel(Path(), [TrainedOn(seen[:99]), TrainedOn(seen[99:])]))
    assert sketch.evidence(made, seen[: count // 5]) > sketch.STANDARD_ERRORS
    assert sketch.evidence(made, others) < sketch.STANDARD_ERRORS
    inside, outside = ([sketch.evidence(made, [k]) for k in keys[:300]] for keys in (seen, others))
    # Told that one of two pictures was trained on, a guess by the sketch is often wrong.
    assert np.greater.outer(inside, outside).mean() < 0.7


def test_scoring_a_pack_on_what_it_was_trained_on_warns(tmp_path):
    write_project(tmp_path, 120)
    ok("extract", "--images", "images", *TINY)
    ok("train", *SMALL, "--epochs", 1, "--set", "splits=train,val")
    ok("pack", "--output", "model.vqa")
    Path("more").mkdir()
    Path("more/test.csv").write_text(Path("train.csv").read_text())

    def warned(*options):
        return json.dumps(ok("eval", "--run", "model.vqa", "--images", "images", *options))

    assert "TRAINED ON a split named 'val'" in warned("--split", "val")
    assert "TRAINED ON many of the pictures" in warned("--data", "more/test.csv")
    assert "TRAINED ON" not in warned("--split", "test")
