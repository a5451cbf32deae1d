"""Putting off Ctrl-C and SIGTERM until a moment when stopping is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, for the block to act on. A second one stops it at once."""
    caught: list[int] = []

    def collect(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) > 1:
            raise KeyboardInterrupt(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, collect) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around a short call into a library that would report an interrupt as an error of its own."""
    caught: list[int] = []
    try:
        with deferred_signals() as caught:
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])
