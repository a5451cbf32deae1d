"""From image files to pixels, on threads or in processes. Nothing here loads torch."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.encoders.images import BadImageError, content_key, pixels_of, read_image
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.system.threads import map_ahead, map_ahead_on

MAX_DECODERS = 32
WORTH_PROCESSES = 1000  # images


class Job(NamedTuple):
    key: str
    name: str
    path: str


class Decoded(NamedTuple):
    jobs: list[Job]
    pixels: NDArray | None  # None when no image could be decoded
    reasons: dict[str, str]  # by key, for those that could not


def decode_batch(jobs: Sequence[Job], spec: Extraction) -> Decoded:
    decoded, pixels, reasons = [], [], {}
    for job in jobs:
        try:
            content = read_image(Path(job.path))
            if content_key(content) != job.key:
                raise BadImageError("changed while being extracted; run the command again")
            pixels.append(pixels_of(content, spec))
            decoded.append(job)
        except BadImageError as error:
            reasons[job.key] = str(error)
    return Decoded(decoded, np.stack(pixels) if pixels else None, reasons)


def decode_ahead(
    decode: Callable[[Sequence[Job]], Decoded], batches: list[Sequence[Job]], cores: int
) -> Generator[Decoded, None, None]:
    """Feed a GPU. Pillow holds the interpreter's lock for too long for threads to fill one."""
    count = min(cores, MAX_DECODERS)
    if sum(map(len, batches)) < WORTH_PROCESSES:
        yield from map_ahead(decode, batches, count, 2 * count)
        return
    # Results come through pipes, so a container's small shared memory does not matter.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from map_ahead_on(pool, decode, batches, 2 * count)
    except BrokenProcessPool:
        raise PipelineError(
            "A process that decodes images was killed, perhaps for lack of memory. Finished shards "
            "are kept. Repeat the command; OMP_NUM_THREADS=4 makes it start only four."
        ) from None


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it does."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
