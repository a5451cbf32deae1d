"""What the command group does for every command: repeated options, signals and safe output."""

import os
import signal
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import pipeline
from pipeline.cli import group
from pipeline.cli.group import COMMANDS, main
from tests.support.project import SMALL, invoke, ok, refused, spawn

CLEAR = "\x1b[2J\x07\r\x9b\u202e"


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_value_without_a_word(name):
    for option in main.get_command(None, name).params:
        if not isinstance(option, click.Option) or option.is_flag:
            continue
        flag = option.opts[0]
        result = invoke(name, flag, "one", f"{flag}=two", "--help")
        assert ("'one' and 'two'" in result.stderr) != option.multiple, flag
        assert bool(result.exit_code) == (flag in group.NEVER_OVERRIDDEN and not option.multiple)
        assert not invoke(name, flag, "one", flag, "one", "--help").stderr


def test_a_later_setting_overrides_and_repeated_columns_are_refused(project):
    assert len(ok("train", *SMALL, "--epochs", 3, "--epochs", 1)["epochs"]) == 1
    assert "comma" in refused("data", "--columns", "image=image", "--columns", "answer=answer")
    ok("data", "--columns", "image=image,answer=answer")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_that_a_library_turns_into_an_error_is_still_one(monkeypatch, number):
    def library(**_):
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            raise ValueError("damaged") from None

    monkeypatch.setattr(pipeline, "evaluate", library, raising=False)
    result = invoke("eval")
    assert (result.exit_code, result.stderr.split()[0]) == (128 + number, "Stopped.")


def test_users_text_is_escaped_on_a_terminal_that_cannot_or_must_not_show_it(project):
    for table in map(Path, ("train.csv", "val.csv")):
        text = table.read_text().replace(",green\n", f',"绿{CLEAR}\n色"\n')
        table.write_text(text.replace("Name the tint", f'"什么{CLEAR}颜色"'), "utf-8", newline="")
    Path("lost.csv").write_text(f'image,question\n"丢{CLEAR}.png",What?\n', "utf-8", newline="")
    for command, shown in (
        (("data",), "\\u4ec0"),
        (("train", *SMALL, "--epochs", 1, "--run", "runs/绿"), "\\u7eff"),
        (("ask", "images/1.png", f"猫{CLEAR}?", "--run", "runs/绿"), "\\u7eff\\x1b[2J\\x07\\r"),
        (("ask", f"丢{CLEAR}.png", "What?", "--run", "runs/绿"), "\\u4e22\\x1b[2J"),
        (("eval", "--run", "runs/绿"), "\\u7eff"),
        (("pack", "--run", "runs/绿", "--output", "绿.vqa"), "\\u7eff"),
        (
            (
                *("predict", "--images", "images", "--data", "lost.csv"),
                *("--run", "绿.vqa", "--output", "绿.csv"),
            ),
            "\\u4e22\\x1b[2J",
        ),
        *(((name, "--help"), "Usage") for name in COMMANDS),
    ):
        runner = CliRunner("cp1252")
        output = runner.invoke(
            main, [*map(str, command)], catch_exceptions=False, color=True
        ).output
        assert shown in output, command
        assert not set(output) & set("\x1b\x07\r\x9b\u202e"), command
        assert "\n\\u8272" not in output  # an answer cannot start a line of its own


def test_a_tables_text_is_escaped_in_a_score_and_in_an_ascii_locale():
    table = f'image,question,answer,answer_type\n1.png,什么颜色,红,"色{CLEAR}"\n'
    Path("val.csv").write_text(table, "utf-8", newline="")
    Path("theirs.json").write_text('[{"question_id": 1, "answer": "red"}]')
    assert "色\\x1b[2J\\x07" in invoke("eval", "--results", "theirs.json").stdout
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "1.png" in spawn("data", env=os.environ | locale, check=True).stdout
