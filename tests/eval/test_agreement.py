"""Whatever made a run, every way of asking it, or its pack, gives the same probabilities."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.inference.evaluation import evaluate_run
from pipeline.runs.folder import FAMILIARITY, open_run
from pipeline.scoring.writers import WRITERS
from tests.support.kinds import KINDS, train_kind
from tests.support.project import COLORS, ok, write_project
from tests.support.server import send, serving
from tests.support.tables import read_rows

pytestmark = pytest.mark.usefixtures("two_members")
# In float32 the ways differ only in the order of their sums. In half precision, the default on
# some processors, such a difference may also tip a rounding.
BOUNDS = {"fp32": 1e-4, "auto": 2e-3}
QUESTIONS = {
    "What color is it?": [],
    "Is this picture mostly red or blue?": [],
    "Name the tint, left of the zebra": [],  # with words that were never trained
    "Name the tint": ["red", "teal", "blue"],  # and such a choice
}
CANNOT_MATTER = {
    "question-only": ["locations.shift", "locations.scale"],  # it is given no locations
    "attention-beta": ["backbone.blocks.2:2.attention.W_p.bias"],  # a softmax removes it
}


@pytest.fixture
def rows(tmp_path):
    """A test split of patchworks, on which no answer is so sure that it hides a fault."""
    write_project(tmp_path)
    random, listed = np.random.default_rng(0), []
    for name in ("a.png", "b.png", "c.png", "d.png", "e.png"):
        patches = random.choice(np.array([*COLORS.values()], np.uint8), (3, 3))
        Image.fromarray(patches).resize((48, 40)).save(f"images/{name}")
        listed += [(name, text, "red", json.dumps(choices)) for text, choices in QUESTIONS.items()]
    listed = [listed[at] for at in random.permutation(len(listed))]
    with Path("test.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "question", "answer", "choices"), *listed])
    return [(Path("images", name), text, QUESTIONS[text]) for name, text, *_ in listed]


def probabilities(answer_lists):
    return [{one["answer"]: one["probability"] for one in answers} for answers in answer_lists]


def idle_tensors(done):
    """Those whose loss would move no probability by a ten-thousandth of itself."""

    def answers():
        explained = done.model.explain_rows(done.inputs, np.arange(len(done.answers)), 5)
        return probabilities(one.answers for one in explained)

    same, idle = [pytest.approx(row, rel=1e-4) for row in answers()], []
    for model in done.model.ensemble.members:
        for name, tensor in model.state_dict().items():
            if name == "untrained":  # no answer is, here. test_held_out.py has some
                continue
            kept = tensor.clone()
            tensor.zero_()
            idle += [name] * (answers() == same)
            tensor.copy_(kept)
    return idle


def check_agreement(run, rows, bound, formats):
    """Return the run's evaluation, from its store, which all else is compared with."""
    # These rows are meant to be unlike the training ones, which would blank their confidences.
    # test_unfamiliar.py checks that all ways agree on that.
    Path(run, FAMILIARITY).unlink()
    done = evaluate_run(open_run(run), "test", None, None, torch.device("cpu"))
    explained = done.model.explain_rows(done.inputs, np.arange(len(rows)), 5)
    expected = [pytest.approx(p, abs=bound) for p in probabilities(e.answers for e in explained)]
    best = (done.answers, pytest.approx(done.confidence.tolist(), abs=bound))

    scored = ok("eval", "--run", run, "--split", "test", "--output", "eval.jsonl")
    assert [row["answer"] for row in read_rows("eval.jsonl")] == done.answers
    ok("pack", "--run", run, "--output", "model.vqa", "--new-choices")
    by_source = {}
    for source in (run, "model.vqa"):
        loading, model = ("--run", source, "--trust-code"), pipeline.load_run(source, "cpu", True)
        images, questions, choices = zip(*rows, strict=True)
        by_source[source] = model.ask(images, questions, 5, choices)
        assert probabilities(by_source[source]) == expected
        assert probabilities(model.ask(*row[:2], 5, row[2]) for row in rows) == expected

        Path("eval.jsonl").unlink()
        ok("eval", "--images", "images", "--data", "test.csv", "--output", "eval.jsonl", *loading)
        assert [row["answer"] for row in read_rows("eval.jsonl")] == done.answers

        image, question, listed = rows[0]
        asked = ok("ask", image, question, "--choices", ",".join(listed), *loading)
        assert probabilities([asked["answers"]]) == expected[:1]
        with serving(source) as port:
            replies = [send(port, image=i, question=q, choices=c)[1] for i, q, c in rows[:6]]
        assert probabilities(reply["answers"] for reply in replies) == expected[:6]

        for output in (f"out{suffix}" for suffix in (formats if source == run else [".csv"])):
            ok("predict", "--images", "images", "--data", "test.csv", "--output", output, *loading)
            written = [(row["prediction"], float(row["confidence"])) for row in read_rows(output)]
            assert tuple(map(list, zip(*written, strict=True))) == best
            assert (
                ok("eval", "--results", output, "--data", "test.csv")["overall"]
                == scored["overall"]
            )
    assert by_source["model.vqa"] == by_source[run]  # the same sums, so to the last bit
    return done


@pytest.mark.parametrize("kind", KINDS)
def test_in_float32_all_agree_and_every_tensor_matters(rows, tiny, kind):
    done = check_agreement(train_kind(kind, tiny), rows, BOUNDS["fp32"], WRITERS)
    assert idle_tensors(done) == CANNOT_MATTER.get(kind, [])


@pytest.mark.parametrize("kind", ["relation", "attention-gamma", "blip-summary", "fit-best"])
def test_in_the_default_precision_all_agree(rows, tiny, kind):
    check_agreement(train_kind(kind, tiny, precision="auto"), rows, BOUNDS["auto"], [".jsonl"])
