"""`run.ask` and `run.predict` take pictures, questions and choices as programs hold them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline.encoders import stream
from pipeline.encoders.encoder import Encoder
from pipeline.inference.encoding import encode_pictures
from pipeline.pictures.decoding import Job
from pipeline.pictures.sources import Source

COLOR, HALF = "What color is it?", "\ud83d"
TWO = ["images/0.png", "images/1.png"]
EACH = [["red", "blue"], ["yes", "no"]]


@pytest.fixture
def run(small):
    return pipeline.load_run("runs/default")


def close_to(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_a_picture_in_any_form_gives_the_answer_of_its_file(run):
    content, pixels = Path(TWO[1]).read_bytes(), np.array(Image.open(TWO[1]))
    expected = close_to(run.ask(TWO[1], COLOR))
    with Path(TWO[1]).open("rb") as file:
        forms = [content, bytearray(content), io.BytesIO(content), file, Image.open(TWO[1])]
        forms += [pixels, torch.from_numpy(pixels), pixels.astype(np.int64), pixels / 255]
        for form in forms:
            assert run.ask(form, COLOR) == expected
        assert run.ask(forms, COLOR) == [expected] * len(forms)
    for several in (np.stack([pixels] * 2), np.array([TWO[1]] * 2), pd.Series([content] * 2)):
        assert run.ask(several, COLOR) == [expected] * 2
    run.explain(pixels, COLOR)[0].plot(pixels, "why.png")
    tifffile.imwrite("deep.tif", deep := pixels[..., 1].astype(np.uint16) * 16)
    assert run.ask(deep, COLOR) == run.ask(deep[..., None], COLOR) == run.ask("deep.tif", COLOR)


def test_what_is_no_picture_marks_only_its_row(run):
    cut = Image.open(io.BytesIO(Path(TWO[0]).read_bytes()[:500]))
    bad = [None, np.nan, b"", np.zeros((3, 9, 9)), io.StringIO("a"), cut, "a\0b", HALF, {}]
    *failed, good = run.predict([*bad, TWO[1]], COLOR)
    assert all(row["error"].startswith("Cannot use the image") for row in failed)
    assert "at index 3: expected numbers shaped (height, width)" in failed[3]["error"]
    assert good["prediction"] == "green"
    with pytest.raises(pipeline.PipelineError, match="expected a path"):
        run.ask(None, COLOR)


@pytest.mark.parametrize(
    ("choices", "meant"),
    [
        ([None, None], [[], []]),
        (pd.Series([np.nan, pd.NA]), [[], []]),
        (np.array(EACH), EACH),
        (pd.Series(map(np.array, EACH), index=[7, 3]), EACH),
        (pd.DataFrame([["red", "blue", None], ["yes", "no", np.nan]]), EACH),
        (pa.chunked_array([[EACH[0], None]]), [EACH[0], []]),
        ([EACH[0], "yes,no"], EACH),
        (["['red' 'blue']", np.nan], [EACH[0], []]),
        (np.array(EACH[0]), [EACH[0]] * 2),
        (pd.Series(EACH[0]), [EACH[0]] * 2),
    ],
)
def test_each_row_gets_its_own_choices(run, choices, meant):
    alone = [run.predict(image, COLOR, own)[0] for image, own in zip(TWO, meant, strict=True)]
    assert run.predict(pd.Series(TWO), np.array([COLOR] * 2), choices) == close_to(alone)


def test_choices_in_doubt_are_refused(run):
    for choices in (pd.Series(["red,blue", "yes,no"]), "red,blue", [None], [EACH[0]] * 3):
        with pytest.raises(pipeline.PipelineError, match="list"):
            run.predict(TWO, COLOR, choices)
    good, bad = run.predict(TWO, COLOR, [EACH[0], "yes"])
    assert (good["prediction"], bad["prediction"]) == ("red", None)
    assert "Expected a list of choices" in bad["error"]


def test_any_question_or_choice_is_answered_or_marks_only_its_row(run):
    odd = st.sampled_from([None, np.nan, pd.NA, HALF, f"red{HALF}", 2, b"red", {}, "red", "[", ""])
    expected = run.predict(TWO[1], COLOR)

    @given(odd | st.text(max_size=4) | st.just([COLOR]), odd | st.lists(odd, max_size=3))
    def check(question, choices):
        first, second = run.predict(TWO, [question, COLOR], [choices, []])
        assert [second] == close_to(expected)
        assert (first["prediction"] is None) == bool((first["error"] or "").encode())
        assert first["prediction"] not in ("None", "nan", "<NA>")

    check()
    rows = run.predict(TWO, [None, COLOR], [None, ["red", HALF]])
    assert "empty" in rows[0]["error"]
    assert "half a character" in rows[1]["error"]


def test_predict_leaves_blank_what_is_below_the_least_confidence(run):
    (sure,) = run.predict(TWO[0], COLOR)
    assert run.predict(TWO[0], COLOR, min_confidence=sure["confidence"]) == [sure]
    blank = {"prediction": None, "runner_up": None}
    assert run.predict(TWO[0], COLOR, min_confidence=1) == [sure | blank]
    with pytest.raises(pipeline.PipelineError, match="from 0 to 1"):
        run.predict(TWO[0], COLOR, min_confidence=80)


def test_each_encoder_on_a_gpu_decodes_on_every_core(run, monkeypatch):
    class Elsewhere:
        spec, device = run.specs[0], torch.device("cuda")

        def __call__(self, pixels):
            return Encoder.__call__(run.encoders[0], pixels)

    ahead, cores, before = stream.decode_ahead, [], torch.get_num_threads()
    monkeypatch.setattr(
        stream, "decode_ahead", lambda *all_: cores.append(all_[-1]) or ahead(*all_)
    )
    torch.set_num_threads(3)
    try:
        jobs = [Job(path, Source(path)) for path in TWO]
        assert len([*encode_pictures(jobs, run.specs * 2, [Elsewhere(), Elsewhere()])]) == 2
        assert (cores, torch.get_num_threads()) == ([3, 3], 3)
    finally:
        torch.set_num_threads(before)
