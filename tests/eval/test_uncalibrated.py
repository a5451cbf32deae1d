"""No figure is called a confidence unless it was calibrated on held-out questions."""

import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support.project import SMALL, invoke, ok, refused
from tests.support.server import send, serving

ASKED = ("images/1.png", "What color is it?")
PREDICT = ("predict", "--images", "images", "--question", ASKED[1], "--output", "out.parquet")


@pytest.fixture(params=["trained on val", "its pack", "format-1", "format-2"])
def run(request):
    if request.param.startswith("format"):
        with zipfile.ZipFile(Path(__file__).parents[1] / f"released/{request.param}.zip") as saved:
            saved.extractall()
        return "runs/default"
    request.getfixturevalue("project")
    ok("train", *SMALL, "--epochs", 1, "--set", "splits=train,val")
    if request.param == "its pack":
        return ok("pack", "--output", "model.vqa") and "model.vqa"
    return "runs/default"


def test_every_interface_gives_a_probability_and_no_confidence(run):
    reply = ok("ask", *ASKED, "--run", run)
    best, probability = reply["answers"][0].values()
    assert (reply["prediction"], reply["confidence"], reply["calibrated"]) == (best, None, False)
    printed = invoke("ask", *ASKED, "--run", run)
    assert printed.stdout.split()[:2] == [f"{probability:.3f}", best]
    assert "not calibrated" in printed.stderr

    expected = {"prediction": best, "confidence": None, "probability": probability}
    assert not ok(*PREDICT, "--run", run)["calibrated"]
    (written,) = [
        row for row in pq.read_table("out.parquet").to_pylist() if row["image"] == "1.png"
    ]
    good, bad = pipeline.load_run(run).predict(ASKED[0], [ASKED[1], ""])
    for row in (written, good):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert good.keys() == bad.keys()

    for command in (("ask", *ASKED), PREDICT, ("serve", "--port", 0)):
        assert "not calibrated" in refused(*command, "--run", run, "--min-confidence", 0.5)
    with pytest.raises(pipeline.PipelineError, match="not calibrated"):
        pipeline.load_run(run).predict(*ASKED, min_confidence=0.5)
    with serving(run) as port:
        fields = {"image": Path(ASKED[0]), "question": ASKED[1]}
        assert send(port, **fields)[1]["confidence"] is None
        assert send(port, **fields, min_confidence=0.5)[0] == 400
        assert send(port, "/api/health")[1]["calibrated"] is False


def test_a_run_that_leaves_val_out_has_a_confidence(small):
    reply = ok("ask", *ASKED, "--min-confidence", 0.1)
    assert (reply["calibrated"], reply["confidence"]) == (True, reply["answers"][0]["probability"])
    assert "probability" not in pipeline.load_run("runs/default").predict(*ASKED)[0]
