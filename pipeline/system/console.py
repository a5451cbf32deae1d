"""Messages and progress. All go to standard error, which leaves standard output to results."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, TextIO

from tqdm import tqdm
from tqdm.utils import disp_len, disp_trim

PLAIN_LINE_SECONDS, QUIET_SECONDS = 7, 8
PLAIN_LINE = (
    "{desc}: {percentage:3.0f}% {n_fmt}/{total_fmt} "
    "[{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"
)
COLUMNS, TITLE_COLUMNS = 80, 40
# What a terminal would obey and not show: control codes, and marks that reorder the text.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_silent = ContextVar("silent", default=False)
_no_progress = ContextVar("no_progress", default=False)
_steps: list[Callable[[], str]] = []  # those under way, each as a line; the innermost is last
_spoke = 0.0  # when


def escaped(text: str, one_line: bool = False) -> str:
    """Safe to print, whatever a user's file put into it."""
    kept = "" if one_line else "\n\t"
    return CONTROLS.sub(lambda code: code[0] if code[0] in kept else ascii(code[0])[1:-1], text)


def say(message: str) -> None:
    if not _silent.get():
        _write(escaped(message))


def _write(line: str, file: TextIO | None = None) -> None:
    _note_speech()
    tqdm.write(line, file=file or sys.stderr)


def _note_speech() -> None:
    global _spoke
    _spoke = time.monotonic()


@contextmanager
def doing(title: str) -> Iterator[None]:
    """Name a step that has nothing to count. It is mentioned only if it takes long."""
    began = time.monotonic()

    def line() -> str:
        return f"{escaped(title, one_line=True)} [{tqdm.format_interval(time.monotonic() - began)}]"

    _steps.append(line)
    try:
        yield
    finally:
        _steps.remove(line)


@contextmanager
def heartbeat() -> Iterator[None]:
    """Whenever nothing has been shown for a while, show the step under way, even a silenced one."""
    ended, file = threading.Event(), sys.stderr  # which a step may redirect

    def beat() -> None:
        while not ended.wait(_spoke + QUIET_SECONDS - time.monotonic()):
            if time.monotonic() - _spoke >= QUIET_SECONDS:
                _write(_steps[-1](), file)

    _note_speech()
    with doing("Still working"):
        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


@contextmanager
def silenced(silent: bool = True, keep_progress: bool = False) -> Iterator[None]:
    """`keep_progress` mutes only the messages, and leaves progress as it is outside."""
    messages = _silent.set(silent)
    progress = _no_progress.set(_no_progress.get() if keep_progress else silent)
    try:
        yield
    finally:
        _no_progress.reset(progress)
        _silent.reset(messages)


def counted(count: int, one: str, many: str = "") -> str:
    """As in "1 image" and "2,000 images". `many` is for words that take more than an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def human_bytes(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class _LiveLine(tqdm):
    """Whole facts, the most wanted first, for as long as they fit."""

    def __str__(self) -> str:
        state, facts = self.format_dict, []
        amount = human_bytes if self.unit == "B" else "{:,.0f}".format
        done, total, seconds = state["n"], state["total"], state["elapsed"]
        rate = state["rate"] or (seconds and (done - state["initial"]) / seconds)
        facts.append(f"{done / total:.0%} of {amount(total)}" if total else amount(done))
        if rate and total:
            facts.append(f"{self.format_interval(max(0, total - done) / rate)} left")
        if rate:
            facts.append(f"{amount(rate) if rate >= 10 else format(rate, '.2g')}/s")
        facts += self.postfix.split(", ") if self.postfix else []
        width = min(COLUMNS, self.ncols if (self.ncols or 0) > 0 else COLUMNS) - 1
        title = self.desc if len(self.desc) <= TITLE_COLUMNS else self.desc[:TITLE_COLUMNS] + "…"
        while len(facts) > 1 and disp_len(f"{title}: {', '.join(facts)}") > width:
            facts.pop()
        return str(disp_trim(f"{title}: {', '.join(facts)}", width))


class Progress:
    """Count, rate and time left: a live line on a terminal, occasional plain lines elsewhere."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._title, self._total = escaped(title, one_line=True), total
        self._units = {"unit": "B", "unit_scale": True} if unit == "B" else {"unit": f" {unit}"}
        self._first = self._done = done
        self._start = time.monotonic()
        self._bar = None
        self.note: str | None = None
        if sys.stderr.isatty() and not _no_progress.get():
            self._bar = _LiveLine(
                desc=self._title, total=total, initial=done, leave=False, delay=0.5, unit=unit
            )

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self.note or "", refresh=False)
            if self._bar.update(count):
                _note_speech()
        elif now - max(self._start, _spoke) >= PLAIN_LINE_SECONDS and not _no_progress.get():
            _write(self._line())

    def _line(self) -> str:
        return tqdm.format_meter(
            self._done,
            self._total,
            time.monotonic() - self._start,
            bar_format=PLAIN_LINE if self._total else None,
            prefix=self._title,
            postfix=self.note,
            initial=self._first,
            **self._units,
        )

    def __enter__(self) -> Self:
        _steps.append(self._line)
        return self

    def __exit__(self, *_: object) -> None:
        _steps.remove(self._line)
        if self._bar is not None:
            self._bar.close()
