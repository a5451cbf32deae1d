"""Stopping at a moment when the training can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the step is saved first. A second one stops at once."""
    caught: list[int] = []

    def collect(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt(number)
        caught.append(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, collect) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
