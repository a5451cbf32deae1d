import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.scoring.intervals import paired_difference
from tests.support.project import ok, refused

MARKUP = "<img src=x onerror=document.title=1></script><b>$\\frac$"


def test_ask_draws_its_plot(trained):
    ok("ask", "images/1.png", f"What color {MARKUP} 猫?", "--plot", "why.png")
    assert Image.open("why.png").width > 1000
    assert "would replace" in refused("ask", "images/1.png", "what?", "--plot", "images/1.png")
    assert "must end in" in refused("ask", "images/1.png", "what?", "--plot", "why.txt")
    short, long = pipeline.load_run("runs/default").explain("images/1.png", ["Tint", "Is it red?"])
    assert short.attention.shape == short.related.shape == (4, 4)
    assert list(long.word_weights) == ["7", "13", "all"]
    assert [len(e.word_weights["7"]) for e in (short, long)] == [1, 3]
    assert long.attention.sum() == pytest.approx(long.word_weights["all"].sum()) == 1


@pytest.fixture
def report(trained):
    with Path("val.csv").open("a") as file:
        file.write(f"4.png,{MARKUP},{MARKUP}\n")
    return ok("report")


def test_the_report_shows_what_the_picture_gives(report):
    assert report["overall"] == ok("eval")["overall"]
    assert report["other_image"] < report["overall"] - 20
    page = Path(report["report"]).read_text()
    assert page.count("data:image/jpeg") == 19
    assert MARKUP not in page
    assert "&lt;img src=x" in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_the_report_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium")
    typing = """<script>
      const cards = [...document.querySelectorAll("figure")];
      const shown = () => cards.filter(card => card.offsetHeight).length;
      const enter = (id, value) => {
        const field = document.getElementById(id);
        field.value = value;
        field.dispatchEvent(new Event("input", {bubbles: true}));
        return shown();
      };
      document.title += JSON.stringify(
        [shown(), enter("search", "TINT"), enter("search", "onerror"), enter("outcome", "right")]);
    </script>"""
    page = tmp_path / "typed.html"
    page.write_text(Path(report["report"]).read_text() + typing)
    quiet = "--disable-background-networking --disable-component-update --disable-sync"
    flags = f"--headless --disable-gpu --disable-quic --no-first-run {quiet} --dump-dom".split()
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    done = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=90
    )
    assert "<title>runs/default on val[19,6,1,0]</title>" in done.stdout


def test_ablate_resumes_and_compares(project):
    Path("mine.toml").write_text(
        'epochs = 3\nscales = [3]\n[full]\npublished = 50.0\n["=no image/.."]\nimage = false'
    )
    result = ok("ablate", "mine.toml", "--seeds", 2)
    full, blind = result["variants"]
    assert blind["difference"] == pytest.approx(blind["mean"] - full["mean"], abs=0.02)
    assert blind["low"] <= blind["difference"] <= blind["high"]
    assert blind["difference"] < 0
    rows = list(csv.DictReader(Path(result["csv"]).read_text().splitlines()))
    assert [(r["variant"], r["published"]) for r in rows] == [
        ("full", "50.00"),
        ("'=no image/..", ""),
    ]
    assert Image.open(result["plot"]).format == "PNG"
    checkpoints = {
        p: p.stat().st_mtime_ns for p in Path("runs/ablate").glob("*/*/last.safetensors")
    }
    assert len(checkpoints) == 4
    assert ok("ablate", "mine.toml", "--seeds", 2) == result
    assert all(path.stat().st_mtime_ns == written for path, written in checkpoints.items())

    runs = sorted(path.parent for path in checkpoints if path.parent.name == "seed-0")
    first, second = ok("report", *runs)["runs"]
    assert second["difference"]["mean"] == pytest.approx(
        second["overall"] - first["overall"], abs=0.02
    )
    assert json.loads((runs[1] / "run.json").read_text())["model"]["scales"] == [3]


def test_the_bootstrap_resamples_images_not_questions():
    gain = np.repeat(np.random.default_rng(0).integers(0, 2, 100), 25).astype(float)
    by_image = paired_difference(gain, 0 * gain, np.arange(2500) // 25)
    by_question = paired_difference(gain, 0 * gain, np.arange(2500))
    assert by_image.mean == by_question.mean == pytest.approx(100 * gain.mean())
    # ±1.96 standard errors of a coin tossed 100 times, and 2,500 times.
    assert by_image.high - by_image.low == pytest.approx(19.6, rel=0.15)
    assert by_question.high - by_question.low == pytest.approx(3.92, rel=0.15)


def test_tensorboard_has_every_epoch(trained):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = events.EventAccumulator("runs/default/tensorboard").Reload().Scalars("val_accuracy")
    expected = [epoch["val_accuracy"] for epoch in ok("train")["epochs"]]
    assert [event.value for event in logged] == pytest.approx(expected)
