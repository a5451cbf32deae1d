import base64
import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.report import gallery
from pipeline.report.confidence import calibration_error, coverage
from pipeline.scoring.intervals import accuracy_interval, paired_difference
from tests.support.browser import overflows, resize, shown, until
from tests.support.project import invoke, ok, refused

MARKUP = "<img src=x onerror=document.title=1></script><b>$\\frac$"
ERASE, DOWN = "\ue003", "\ue015"  # keys


def add_to_val(*rows):
    with Path("val.csv").open("a") as file:
        file.writelines(f"{row}\n" for row in rows)


def table_in(page, name):
    content = re.search(f'download="{name}.csv" href="data:text/csv;base64,([^"]*)', page)[1]
    return list(csv.reader(base64.b64decode(content).decode("utf-8-sig").splitlines()))


def test_the_report_gives_the_gain_over_a_question_only_model(small):
    ok("report")  # which trains that model
    add_to_val(f"4.png,{MARKUP},{MARKUP}", "4.png,Name the tint,=Teal", "7.png,Name the tint,=TEAL")
    report, scored = ok("report"), ok("eval")
    assert (report["overall"], report["interval"]) == (scored["overall"], scored["interval"])
    assert report["question_only"] == ok("eval", "--run", "runs/default/question-only")["overall"]
    gain = report["gain"]
    assert gain["mean"] == pytest.approx(report["overall"] - report["question_only"], abs=0.02)
    assert gain["low"] < gain["mean"] < gain["high"]
    assert report["other_image"] < report["overall"] - 20
    assert report["ceiling"] == round(100 * 18 / 21, 2)
    trained, asked = (
        [r["answer"] for r in csv.DictReader(Path(f"{s}.csv").read_text().splitlines())]
        for s in ("train", "val")
    )
    commonest = max(sorted(trained), key=trained.count)
    assert report["commonest"] == round(100 * asked.count(commonest) / 21, 2)
    page = Path(report["report"]).read_text()
    assert page.count("data:image/jpeg") == page.count("% confidence") == 21
    assert ["'=Teal", "green", "2"] in table_in(page, "confusions")
    assert table_in(page, "coverage")[1] == ["0.0", "21", "100.0", str(report["overall"])]
    assert MARKUP not in page
    assert "&lt;img src=x" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_the_report_in_a_browser(small, browser):
    add_to_val(f"4.png,{MARKUP},{MARKUP}")
    browser.get(Path(ok("report", "--skip-baseline")["report"]).absolute().as_uri())
    resize(browser, 360, 700)
    assert not overflows(browser)
    counts = [len(shown(browser, "figure"))]
    for field, text in (("search", "TINT"), ("search", ERASE * 4 + "onerror"), ("outcome", DOWN)):
        browser.find_element("id", field).send_keys(text)
        counts.append(len(shown(browser, "figure")))
    assert (counts, browser.title) == ([19, 6, 1, 0], "Report on val.csv (val): runs/default")


def test_a_confusion_leads_to_its_examples_and_filters_outlast_back(small, browser, monkeypatch):
    add_to_val(*(f"{n % 6 + 3}.png,Name tint {n},shade {n // 2}" for n in range(8)))
    monkeypatch.setattr(gallery, "CARDS", 20)
    page = Path(ok("report", "--skip-baseline", "--by", "question")["report"]).absolute()
    browser.get(page.as_uri())
    resize(browser, 390, 700)
    cut_off = (
        "return [...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)"
    )
    assert not browser.execute_script(cut_off)
    links = browser.find_elements("css selector", "#confusions a")
    for link, (expected, answered, _) in zip(
        links, table_in(page.read_text(), "confusions")[1:], strict=True
    ):
        link.click()
        assert set(shown(browser, "figure b")) == {answered}
        assert all(f"Expected: {expected}" in card for card in shown(browser, "figure"))
    browser.find_element("css selector", "figure:not([hidden]) .picture").click()
    assert ".png" in shown(browser, "dialog")[0]

    browser.get(page.as_uri())
    browser.find_element("id", "search").send_keys("Expected: shade")
    cards = shown(browser, "figure")
    assert len(cards) == 8
    browser.execute_script("addEventListener('unload', () => {})")  # so that Back loads it again
    browser.get("about:blank")
    browser.back()
    until(browser, lambda: shown(browser, "figure") == cards)


def test_what_was_left_out_or_trained_on_is_said_and_the_hint_works(small):
    rows = Path("train.csv").read_text().splitlines()[:4]
    rows += ["gone.png,What is it?,red", "1.png,What is it?,", "0.png,What is it?,red"]
    types = ["answer_type", *"aabbbb"]
    Path("my own.csv").write_text("".join(f"{r},{t}\n" for r, t in zip(rows, types, strict=True)))
    Path("runs/default/question-only").touch()  # so that none can be trained
    result = invoke("eval", "--data", "my own.csv", "--skip-missing")
    assert re.search(r"  a +[0-9.]+  of 2\n  b +[0-9.]+  of 2\n", result.stdout)
    hint = shlex.split(result.stderr.rpartition("Next: pipeline ")[2])
    report = ok(*hint)
    assert (report["gain"], report["left_out"], report["blank"]) == (None, 1, 1)
    page = Path(report["report"]).read_text()
    assert "no question-only model" in page
    for text in (result.stdout, page):
        assert all(cause in text for cause in ("are missing", "have no answer", "TRAINED ON 3"))


def test_only_a_report_is_replaced(small):
    command, usual = ("report", "--skip-baseline"), Path("runs/default/report.html")
    usual.write_text("<p>mine")
    assert "would replace" in refused(*command)
    usual.write_text('<!doctype html><b id="overall">1</b>')  # as an earlier release left it
    ok(*command)
    assert ok(*command, "--split", "test")["questions"] == 9
    assert ".html" in refused(*command, "--output", "tables.csv")
    shutil.move("images", "moved")
    ok(*command, "--output", "new/page.html", "--images", "moved")
    assert "not found" not in Path("new/page.html").read_text()


def test_baselines_keep_to_the_choices(small):
    rows = ['0.png,Name the tint,red,"red,blue"', '1.png,Name the tint,teal,"teal,green"']
    Path("quiz.csv").write_text("\n".join(["image,question,answer,choices", *rows]))
    assert ok("report", "--data", "quiz.csv", "--skip-baseline")["ceiling"] == 50


def test_calibration_error_and_coverage_by_hand():
    confidence, scores = np.array([0.15, 0.15, 0.95, 1.0]), np.array([0.0, 1, 1, 0])
    assert calibration_error(confidence, scores) == pytest.approx((0.7 + 0.95) / 4)
    rows = {row["min_confidence"]: tuple(row.values())[1:] for row in coverage(confidence, scores)}
    assert (rows[0], rows[0.95], rows[0.99]) == ((4, 100, 50), (2, 50, 50), (1, 25, 0))


def test_an_accuracys_interval_is_the_bootstraps_but_never_certain():
    random, images = np.random.default_rng(0), np.arange(4000) // 10
    scores = (random.random(4000) < random.random(400)[images]).astype(float)
    resampled = paired_difference(scores, 0 * scores, images)[1:]
    assert accuracy_interval(scores, images) == pytest.approx(resampled, abs=0.25)
    assert accuracy_interval(np.ones(20), np.arange(20)) == [83.89, 100]  # Wilson's


@given(st.lists(st.tuples(st.sampled_from([0, 0.3, 0.9, 1]), st.integers(0, 5)), min_size=1))
def test_an_interval_holds_its_score(questions):
    scores, units = map(np.array, zip(*questions, strict=True))
    low, high = accuracy_interval(scores.astype(float), units)
    assert 0 <= low <= round(100 * scores.mean(), 2) <= high <= 100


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
    first, second = ok("report", *runs, "--skip-baseline")["runs"]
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
