"""Keeping the decoders' warnings and log lines in: they quote headers, which name patients."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

LIBRARIES = ("pydicom", "tifffile")

_lock, _undo, _inside = threading.Lock(), ExitStack(), 0


@contextmanager
def quietly() -> Iterator[None]:
    """The settings are the whole process's, so the last thread to leave restores them."""
    global _inside
    with _lock:
        if not _inside:
            _undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module="|".join((*LIBRARIES, __package__)))
            for logger in map(logging.getLogger, LIBRARIES):
                _undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
        _inside += 1
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                _undo.close()
