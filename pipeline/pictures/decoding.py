"""From image files to pixels, on threads or in processes. Nothing here loads torch."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.errors import PipelineError
from pipeline.pictures.images import BadImageError, pixels_of, traits_of
from pipeline.pictures.sources import Reader, Source
from pipeline.pictures.spec import PixelSpec
from pipeline.system.hashes import content_key
from pipeline.system.threads import map_ahead, map_ahead_on

MAX_DECODERS = 32
WORTH_PROCESSES = 1000  # images


class Job(NamedTuple):
    name: str
    source: Source | bytes | Image.Image | BadImageError  # where the picture is, or what was there
    key: str = ""  # what its content must hash to, if it is bound for a store


class Decoded(NamedTuple):
    jobs: list[Job]
    pixels: NDArray | None  # None when no image could be decoded
    reasons: dict[str, str]  # by name, for those that could not


def loaded(job: Job, reader: Reader) -> Job:
    """A table is read in order, by one thread. Files are left to the threads that decode."""
    if not isinstance(job.source, Source) or job.source.row is None:
        return job
    try:
        return job._replace(source=reader.read(job.source))
    except BadImageError as error:
        return job._replace(source=error)


def decode_batch(jobs: Sequence[Job], spec: PixelSpec) -> Decoded:
    decoded, pixels, reasons = [], [], {}
    for job in jobs:
        try:
            pixels.append(pixels_of(_content(job, spec), spec))
            decoded.append(job._replace(source=b""))  # which need not come back through a pipe
        except BadImageError as error:
            reasons[job.name] = str(error)
    return Decoded(decoded, np.stack(pixels) if pixels else None, reasons)


def _content(job: Job, spec: PixelSpec) -> bytes | Image.Image:
    content = Reader().read(job.source) if isinstance(job.source, Source) else job.source
    if isinstance(content, BadImageError):
        raise content
    if job.key and isinstance(content, bytes):
        if content_key(content) != job.key:
            raise BadImageError("changed while being extracted; run the command again")
        if spec.awaits_range and traits_of(content, spec.pixel_rules).deep:
            pixels_of(content, spec)  # damage is the likelier reason
            raise BadImageError("the store has no range for it yet; run the command again")
    return content


def decode_ahead(
    decode: Callable[[Sequence[Job]], Decoded],
    batches: Iterable[Sequence[Job]],
    images: int,
    cores: int,
) -> Generator[Decoded]:
    """Feed a GPU. Pillow holds the interpreter's lock for too long for threads to fill one."""
    count = min(cores, MAX_DECODERS)
    if images < WORTH_PROCESSES:
        yield from map_ahead(decode, batches, count, 2 * count)
        return
    # Results come through pipes, so a container's small shared memory does not matter.
    pool = _Decoders(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from map_ahead_on(pool, decode, batches, 2 * count)
    except BrokenProcessPool:
        raise PipelineError(
            "A process that decodes images was killed, perhaps for lack of memory. Finished shards "
            "are kept. Repeat the command; OMP_NUM_THREADS=4 makes it start only four."
        ) from None


class _Decoders(ProcessPoolExecutor):
    def submit(self, *arguments: Any, **options: Any) -> Future[Any]:
        with main_hidden():  # this is where processes are spawned
            return super().submit(*arguments, **options)


@contextmanager
def main_hidden() -> Iterator[None]:
    """A spawned process runs the user's script again, unless it cannot tell which that is."""
    main = sys.modules["__main__"]
    stand_in = sys.modules["__main__"] = ModuleType("__main__")
    vars(stand_in).update(vars(main), __spec__=None, __file__=None)
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it does."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
