import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.report import fonts
from pipeline.report.heat import Heat
from tests.support.project import invoke, ok, refused

MARKUP = "<img src=x onerror=document.title=1></script><b>$\\frac$"
ASK = ("ask", "images/1.png", "What color is it?")


def test_ask_draws_its_plot(small):
    ok("ask", "images/1.png", f"What color {MARKUP} 猫?", "--plot", "why.png")
    assert Image.open("why.png").width > 1000
    assert "would replace" in refused(*ASK, "--plot", "images/1.png")
    assert "must end in" in refused(*ASK, "--plot", "why.txt")
    short, long = pipeline.load_run("runs/default").explain("images/1.png", ["Tint", "Is it red?"])
    assert short.attention.shape == short.related.shape == (4, 4)
    assert [len(e.word_weights["3"]) for e in (short, long)] == [1, 3]
    assert long.attention.sum() == pytest.approx(1) == long.word_weights["3"].sum()


def test_characters_without_a_font_are_named(monkeypatch, capsys):
    monkeypatch.setattr(fonts, "_installed", list)
    assert fonts.Fonts(["a 猫"]).drawable("a 猫") == "a [U+732B]"
    assert "Install one" in capsys.readouterr().err


def test_attention_is_colour_and_leaves_the_rest_alone():
    weights = np.zeros((4, 4))
    weights[0, 3] = 1
    heat = Heat.of(weights)
    drawn = np.asarray(heat.over(Image.new("RGB", (64, 64), (90, 90, 90))))
    assert heat.top == 16
    assert np.ptp(drawn[4, 60]) > 100
    assert (drawn[32:] == 90).all()
    assert Heat.of(np.ones((4, 4))).levels.max() == 0.5


def test_not_sure_below_the_least_confidence(small):
    sure = ok(*ASK)
    assert (sure["prediction"], sure["confidence"]) == tuple(sure["answers"][0].values())
    assert ok(*ASK, "--min-confidence", sure["confidence"]) == sure
    assert ok(*ASK, "--min-confidence", 1) == sure | {"prediction": None}
    assert invoke(*ASK, "--min-confidence", 1).stdout.startswith("Not sure")
    for wrong in (80, "nan"):
        assert "0.8 for 80%" in refused(*ASK, "--min-confidence", wrong)


def test_choices_and_unknown_words_are_named(small):
    asking = ("ask", "images/1.png", "What zzyzx color?", "--choices", 'Green,green,red,"a, b"')
    result = ok(*asking)
    assert [answer["answer"] for answer in result["answers"]] == ["Green", "red", "a, b"]
    assert (result["unknown_words"], result["unscored"]) == (["zzyzx"], ["a, b"])
    assert all(word in invoke(*asking).stderr for word in ("zzyzx", "a, b"))
    assert "None of the choices" in refused(*ASK, "--choices", "cat,dog")


def test_choices_may_be_repeated_and_are_two_at_least(small):
    several = ok(*ASK, "--choices", "green", "--choices", "red,blue")
    assert several == ok(*ASK, "--choices", "green,red,blue")
    assert len(several["answers"]) == 3
    assert "only choice" in refused(*ASK, "--choices", "red or green")
    assert "not UTF-8" in refused(*ASK, "--choices", "red,gr\udcfcn")
