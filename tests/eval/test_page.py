"""The page of `serve`, in Chromium and in Firefox."""

import base64
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from eval.serve import model_worker
from eval.serve.model_worker import ModelWorker
from pipeline.inference import evidence
from tests.support.browser import overflows, shown, until
from tests.support.browser import resize as emulate
from tests.support.firefox import firefox, set_viewport
from tests.support.project import COLORS, SMALL, ok, picture
from tests.support.server import send, serving

COLOR = "What color is it?"
MARKUP = "<img src=x onerror=document.title=1>"
ENTER = "\ue007"


IN_BOTH = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)


@pytest.fixture(scope="module")
def started_firefox():
    with firefox() as started:
        yield started


@pytest.fixture
def browser(request, browser):
    is_firefox = getattr(request, "param", "") == "firefox"
    return request.getfixturevalue("started_firefox") if is_firefox else browser


def resize(browser, *size):
    (set_viewport if browser.name == "firefox" else emulate)(browser, *size)


def errors(browser):
    """Those in the console since the last call. Firefox's driver keeps none."""
    return [] if browser.name == "firefox" else browser.get_log("browser")


def visit(browser, port):
    browser.get(f"http://127.0.0.1:{port}/")
    until(browser, lambda: any(shown(browser, "#model")))  # `get` may return before the script runs


def give(browser, how, path):
    script = """
      const [how, name, content] = arguments, data = new DataTransfer();
      data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
      // Firefox drops the files of a ClipboardEvent that a script makes.
      const carried = { clipboardData: data, dataTransfer: data };
      document.dispatchEvent(Object.assign(new Event(how), carried));"""
    browser.execute_script(script, how, path, base64.b64encode(Path(path).read_bytes()).decode())


def ask(browser, text):
    """By keyboard alone, so the focus has to be in the right place."""
    count = len(shown(browser, ".verdict b"))
    browser.switch_to.active_element.send_keys(text + ENTER)
    until(browser, lambda: len(shown(browser, ".verdict b")) > count)
    return shown(browser, ".verdict b")


def typed(browser):
    return browser.find_element("id", "question").get_attribute("value")


def in_view(browser, selector):
    """Whether the first match is on the screen, with nothing over its top or its bottom."""
    script = """
      const element = document.querySelector(arguments[0]), box = element.getBoundingClientRect();
      return [box.top + 2, box.bottom - 2].every(
        (y) => element.contains(document.elementFromPoint(box.left + box.width / 2, y)));"""
    return browser.execute_script(script, selector)


@contextmanager
def opened(browser, size=(1200, 700)):
    with serving("runs/default") as port:
        resize(browser, *size)
        visit(browser, port)
        give(browser, "drop", "images/1.png")
        until(browser, lambda: shown(browser, "#picture"))
        yield


@contextmanager
def held_up(monkeypatch, method):
    """The server does not reply until the block ends."""
    free, work = threading.Event(), getattr(ModelWorker, method)

    def later(*given):
        free.wait(60)
        yield from work(*given)

    monkeypatch.setattr(ModelWorker, method, later)
    try:
        yield
    finally:
        free.set()


@IN_BOTH
def test_the_page(small, browser, monkeypatch):
    picture(1, COLORS["green"], (900, 700)).save("large.tif")
    with serving("runs/default") as port:
        resize(browser, 360, 700)
        errors(browser)
        visit(browser, port)
        browser.find_element("id", "question").send_keys(COLOR + ENTER)
        assert "Add a picture" in shown(browser, "#error")[0]
        browser.find_element("id", "file").send_keys(str(Path("large.tif").absolute()))
        until(browser, lambda: shown(browser, "#picture"))
        assert ask(browser, "") == ["green"]
        assert len(ask(browser, MARKUP + "w" * 80)) == 2
        assert shown(browser, ".asked")[0].startswith(MARKUP)
        assert "onerror" in shown(browser, ".caution")[0]
        assert "question is unlike" in shown(browser, ".unfamiliar")[0]
        assert "%" not in shown(browser, ".card")[0] and not shown(browser, "#toggle")
        assert not overflows(browser)
        assert errors(browser) == []

        give(browser, "drop", "val.csv")
        assert "cannot be decoded" in until(browser, lambda: shown(browser, "#refusal"))[0]
        monkeypatch.setattr(model_worker, "REMEMBERED_PICTURES", 1)
        give(browser, "paste", "images/2.png")
        until(browser, lambda: not shown(browser, ".card"))
        send(port, "/api/pictures", image=Path("images/0.png"))  # so the page must send its again
        assert ask(browser, COLOR) == ["blue"]
    browser.switch_to.active_element.send_keys(COLOR + ENTER)
    assert "does not answer" in until(browser, lambda: shown(browser, "#error"))[0]
    assert typed(browser) == COLOR


@IN_BOTH
def test_the_model_describes_itself_and_an_example_gets_its_map(small, browser, monkeypatch):
    with opened(browser):
        browser.find_element("css selector", "#card-of-model summary").click()
        assert "45 questions about 15 images" in shown(browser, "#facts")[0]
        assert ".csv" not in shown(browser, "#facts")[0]
        buttons = browser.find_elements("css selector", "#examples button")
        next(button for button in buttons if button.text == COLOR).click()
        assert until(browser, lambda: shown(browser, ".verdict b")) == ["green"]
        # Every part of this picture is green.
        until(browser, lambda: "No one part" in "".join(shown(browser, "#no-map")))
        monkeypatch.setattr(evidence, "drops", lambda _: np.eye(4) * 0.4)
        ask(browser, COLOR)
        until(browser, lambda: len(shown(browser, "#heat, #scale")) == 2)
        assert (shown(browser, "#top, #answered"), shown(browser, "#no-map")) == (
            ["green", "40"],
            [],
        )


def test_choices_are_added_one_by_one_and_serve_one_question(small, browser):
    with opened(browser):
        question, choice = (browser.find_element("id", name) for name in ("question", "choice"))
        choice.send_keys("red, blue")
        question.send_keys(COLOR + ENTER)
        assert "only choice" in shown(browser, "#error")[0]
        browser.find_element("css selector", "#chosen button").click()
        choice.send_keys(ENTER.join(["red", "Red", "a, b", "blue", ""]))
        assert shown(browser, "#chosen span") == ["red", "a, b", "blue"]
        assert ask(browser, "")[0] in ("red", "blue")
        assert shown(browser, ".among") == ["Chosen among: red · a, b · blue"]
        question.click()
        assert (ask(browser, COLOR)[0], len(shown(browser, ".among"))) == ("green", 1)
        browser.find_elements("css selector", ".again")[1].click()
        assert shown(browser, "#chosen span") == ["red", "a, b", "blue"]


def test_a_guess_and_an_uncalibrated_answer_do_not_look_sure(small, browser, monkeypatch):
    def looks(*probabilities):
        answers = [{"answer": "green", "probability": p} for p in probabilities]
        changed = {"answers": answers, "confidence": probabilities[0]}
        monkeypatch.setattr(model_worker, "reply", lambda *given: reply(*given) | changed)
        ask(browser, COLOR)
        weight = browser.find_element("css selector", ".verdict b").value_of_css_property
        return weight("font-weight"), shown(browser, ".verdict span")[0]

    reply = model_worker.reply
    with opened(browser):
        assert looks(0.9, 0.1) == ("700", "90% confidence")
        assert looks(0.05, 0.04) == ("400", "only a guess, 5% confidence")
        assert looks(0.52, 0.48) == ("400", "only a guess, 52% confidence")
    Path("runs").rename("calibrated")
    ok("train", *SMALL, "--epochs", 1, "--set", "splits=train,val")
    with opened(browser):
        assert looks(0.99, 0.01) == ("400", "no confidence: the model was not calibrated")
        assert "%" not in shown(browser, ".card")[0]


@IN_BOTH
@pytest.mark.parametrize("size", [(375, 560), (1200, 600)])
def test_the_answer_its_map_and_a_refusal_are_in_view(small, browser, size):
    with opened(browser, size):
        for question in ("Name the tint", *[COLOR] * 4):
            ask(browser, question)
            assert all(in_view(browser, part) for part in (".head", "#frame", "#toggle"))
        browser.execute_script("scrollTo(0, 1e6)")
        browser.find_elements("css selector", ".look")[-1].click()
        assert shown(browser, "#about") == ["Name the tint"]
        assert all(in_view(browser, part) for part in ("#frame", "#toggle", "#name"))
        give(browser, "drop", "val.csv")
        (refusal,) = until(browser, lambda: shown(browser, "#refusal"))
        assert refusal.startswith("val.csv: Cannot use")
        assert refusal.endswith("still about images/1.png.")
        assert (in_view(browser, "#refusal"), shown(browser, "#name")) == (True, ["images/1.png"])
        assert not overflows(browser)


def test_enter_twice_while_a_picture_loads_asks_once(small, browser, monkeypatch):
    with opened(browser):
        with held_up(monkeypatch, "show"):
            give(browser, "drop", "images/2.png")
            browser.switch_to.active_element.send_keys(COLOR + ENTER + ENTER + "Name the")
        assert until(browser, lambda: shown(browser, ".verdict b")) == ["blue"]
        assert (len(shown(browser, ".card")), typed(browser)) == (1, "Name the")
        assert not shown(browser, "#error")


def test_a_frozen_server_and_a_huge_file_end_in_a_message(small, browser, monkeypatch):
    monkeypatch.setattr(model_worker, "MAX_FILE_BYTES", 10_000)
    Path("huge.png").write_bytes(bytes(10_001))
    with opened(browser), held_up(monkeypatch, "ask"), held_up(monkeypatch, "show"):
        give(browser, "drop", "huge.png")
        assert "limit of 10,000 bytes" in until(browser, lambda: shown(browser, "#refusal"))[0]
        browser.execute_script(
            "const after = AbortSignal.timeout; "
            "AbortSignal.timeout = (ms) => after.call(AbortSignal, ms / 200)"
        )
        browser.switch_to.active_element.send_keys(COLOR + ENTER)
        assert "no reply in 30 seconds" in until(browser, lambda: shown(browser, "#error"))[0]
        assert (shown(browser, ".card"), typed(browser)) == ([], COLOR)
