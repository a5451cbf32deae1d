import io
import sys
import time

import pytest
from tqdm.utils import disp_len

from pipeline.system import console
from pipeline.system.console import Progress, counted, say, silenced


def test_only_one_of_a_thing_is_singular():
    assert [counted(n, "image") for n in (0, 1, 2000)] == ["0 images", "1 image", "2,000 images"]
    assert [counted(n, "box is", "boxes are") for n in (1, 2)] == ["1 box is", "2 boxes are"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("title", "total", "unit", "shown"),
    [
        ("Epoch 12", 443_757, "questions", "waiting for data 12%"),
        ("Unpacking v2_Annotations_Train_mscoco.zip", 13e9, "B", "13.0GB"),
        ("图片" * 40, None, "images", "图片"),
    ],
)
def test_the_live_line_fits_80_columns(monkeypatch, title, total, unit, shown):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Progress(title, total, unit) as progress:
        progress.note = "loss 1.234, waiting for data 12%"
        progress._bar.start_t -= 400
        progress._bar.last_print_t -= 400
        progress.advance(200_000)
    assert shown in terminal.getvalue()
    assert max(map(disp_len, terminal.getvalue().split("\r"))) < 80


@pytest.mark.parametrize("outer", [False, True])
def test_progress_can_outlast_the_messages_but_not_an_outer_silence(monkeypatch, capsys, outer):
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", 0)
    with silenced(outer), silenced(keep_progress=True), Progress("Work", 2, "items") as progress:
        say("message")
        progress.advance(1)
    printed = capsys.readouterr().err
    assert ("Work" in printed, "message" in printed) == (not outer, False)


def test_a_long_step_is_named_even_in_silence_and_nothing_follows_the_end(monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())

    def wait_for(text):
        end = time.monotonic() + 30
        while text not in shown.getvalue():
            assert time.monotonic() < end
            time.sleep(0.01)

    with console.heartbeat(), silenced():
        with console.doing("Reading a\x1b.json"):
            wait_for("Reading a\\x1b.json [00:0")
            with Progress("Epoch 1", 4, "questions") as progress:
                progress.advance(1)
                wait_for("Epoch 1:  25% 1/4")
        shown.seek(shown.truncate(0))
        wait_for("Still working")
    said = shown.getvalue()
    time.sleep(0.05)
    assert shown.getvalue() == said
