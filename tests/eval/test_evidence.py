"""A map shows what the answer rests on, and a long request starves no other."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline
from eval.serve import model_worker
from pipeline.inference.predictor import TrainedRun
from pipeline.system.recent import remembering
from tests.support.kinds import train_kind
from tests.support.project import COLORS, ok, write_project
from tests.support.server import reply_to, request, send, serving

COLOR = "What color is it?"


@pytest.mark.parametrize("cell", [(0, 3), (2, 1)])
def test_the_peak_is_on_the_only_thing_in_the_picture(small, cell):
    pixels = np.full((40, 80, 3), 128, np.uint8)
    pixels[10 * cell[0] :, 20 * cell[1] :][:10, :20] = COLORS["green"]
    Image.fromarray(pixels).save("spot.png")
    run, choices = pipeline.load_run("runs/default"), ["green", "red"]
    chance = {
        name: {a.answer: a.probability for a in run.ask(image, COLOR, choices=choices)}
        for name, image in (("spot", pixels), ("plain", np.full_like(pixels, 128)))
    }
    (found,) = run.explain(pixels, COLOR, choices=choices, evidence=True)
    best = found.answers[0].answer
    assert np.unravel_index(found.evidence.argmax(), (4, 4)) == cell
    assert found.evidence.max() == pytest.approx(chance["spot"][best] - chance["plain"][best], 0.02)
    with serving("runs/default") as port:
        fields = {"question": COLOR, "choices": choices, "explain": 1}
        served = send(port, image=Path("spot.png"), **fields)[1]["attention"]
    assert served["drop"] == pytest.approx(found.evidence.max(), abs=0.02)
    assert np.unravel_index(np.argmax(served["weights"]), (4, 4)) == cell


def test_a_sum_of_models_shows_evidence_and_reads_many_choices_in_turns(
    tmp_path, tiny, monkeypatch
):
    write_project(tmp_path)
    run = train_kind("fit", tiny)
    pictures = ["images/1.png", "images/2.png", "images/1.png"]
    first, second, third = pipeline.load_run(run).explain(pictures, COLOR)
    assert first.attention.shape == (4, 4) and first.attention.sum() == pytest.approx(1)
    assert first.attention.argmax() == first.evidence.argmax()
    assert np.allclose(first.evidence, third.evidence, atol=1e-5)
    assert not np.allclose(first.evidence, second.evidence, atol=1e-5)
    ok("ask", "images/1.png", COLOR, "--run", run, "--plot", "why.png")

    answer, order, busy = TrainedRun.answer, [], threading.Event()

    def slowly(model, pairs, top):
        order.append(len(pairs[0][1].choices))
        busy.set()
        time.sleep(0.02)
        return answer(model, pairs, top)

    choices, fields = [f"tint {n}" for n in range(40)], {"image": Path(pictures[0]), "top": 40}
    expected = pipeline.load_run(run).ask(pictures[0], COLOR, 40, choices)
    with serving(run) as port:
        monkeypatch.setattr(TrainedRun, "answer", slowly)
        long = request(port, question=COLOR, choices=",".join(choices), **fields)
        busy.wait(30)
        assert send(port, question=COLOR, **fields)[0] == 200
        answers = reply_to(long)[1]["answers"]
    assert order[-1] == 40 and set(order[:-1]) == {0, model_worker.CHOICES_PER_STEP}
    assert order.index(0) < len(order) - 2
    assert {a["answer"]: a["probability"] for a in answers} == pytest.approx(
        {a.answer: a.probability for a in expected}, abs=1e-4
    )


@given(st.lists(st.lists(st.sampled_from("abcdef"), max_size=6), max_size=6), st.integers(1, 7))
def test_remembered_values_are_right_and_computed_once(calls, most):
    computed = []
    values = remembering(lambda texts: computed.extend(texts) or map(str.upper, texts), most)
    assert [values(texts) for texts in calls] == [[*map(str.upper, texts)] for texts in calls]
    assert most < 6 or len(computed) == len(set(computed))
