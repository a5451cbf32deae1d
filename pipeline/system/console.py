"""Messages and progress. All go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from tqdm import tqdm

PLAIN_LINE_SECONDS = 10

_silent = ContextVar("silent", default=False)


def say(message: str) -> None:
    if not _silent.get():
        tqdm.write(message, file=sys.stderr)


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    token = _silent.set(silent)
    try:
        yield
    finally:
        _silent.reset(token)


def human_bytes(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class Progress:
    """Count, rate and time left: a live line on a terminal, occasional plain lines elsewhere."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._title, self._total = title, total
        self._units = {"unit": "B", "unit_scale": True} if unit == "B" else {"unit": f" {unit}"}
        self._first = self._done = done
        self._start = self._printed = time.monotonic()
        self._bar = None
        self.note: str | None = None
        if sys.stderr.isatty() and not _silent.get():
            self._bar = tqdm(
                desc=title, total=total, initial=done, leave=False, delay=0.5, **self._units
            )

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self.note or "", refresh=False)
            self._bar.update(count)
        elif now - self._printed >= PLAIN_LINE_SECONDS:
            self._printed = now
            line = tqdm.format_meter(
                self._done,
                self._total,
                now - self._start,
                ncols=0,
                prefix=self._title,
                postfix=self.note,
                initial=self._first,
                **self._units,
            )
            say(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
