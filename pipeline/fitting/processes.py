"""Training some of `fit`'s candidates on the other cores, each share in a process of its own.

It only saves time: `fit` opens each run afterwards, and itself finishes whatever is unfinished.
multiprocessing is no use here, since it would run the caller's script again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.discovery import find_data
from pipeline.runs.stores import FittedStore, fitted_pictures
from pipeline.settings import Asked
from pipeline.system.devices import claim_device
from pipeline.training.distributed import Ranks
from pipeline.training.start import Job
from pipeline.training.train import job_on, train_job


class Order(NamedTuple):
    """A job, without its questions."""

    path: Path
    asked: Asked
    store: str
    data: list[tuple[str, Path]]
    columns: dict[str, str]
    answer_keys: str | None
    split_values: dict[str, str]
    answer_map: AnswerMap | None
    skip_missing: bool
    fold: tuple[int, int]

    @classmethod
    def of(cls, job: Job) -> "Order":
        data, by, store = job.splits.data, job.splits.division, job.splits.store.path
        given = (
            list(data.given),
            data.columns,
            data.answer_keys,
            data.split_values,
            data.answer_map,
            by.skip_missing,
            (by.fold, by.folds),
        )
        return cls(job.path, job.asked, store, *given)


@contextmanager
def in_background(jobs: Sequence[Job]) -> Iterator[Callable[[], object]]:
    """Begin the jobs, and give a function that waits for them. Leaving stops them."""
    # -P, so that no file of the user's can hide a module.
    command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment, bufsize=0
    ) as process:
        assert process.stdin is not None
        with suppress(OSError):
            pickle.dump((torch.get_num_threads(), [*map(Order.of, jobs)]), process.stdin)
        yield process.wait


def work() -> None:
    threads, orders = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    ranks = Ranks(claim_device("cpu"))
    for path, asked, address, given, columns, keys, split_values, answer_map, *division in orders:
        store = FittedStore(address, index=fitted_pictures(path.parents[1]))
        data = find_data(given, store.folders(), columns, remembered=keys, answer_map=answer_map)
        data.split_values = split_values
        train_job(job_on(path, asked, data, store, *division), ranks)


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, so no run stays locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
