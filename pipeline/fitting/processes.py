"""Training `fit`'s members on all the cores, one in each process.

It only saves time: `fit` opens each run afterwards, and itself finishes whatever is unfinished.
multiprocessing is no use here, since it would run the caller's script again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from pipeline.system.console import doing
from pipeline.system.devices import claim_device
from pipeline.training.distributed import Ranks
from pipeline.training.start import Job
from pipeline.training.train import train_job

JOBS = "jobs"


def shared_out(jobs: Sequence[Job], others: int) -> Generator[Job]:
    """This process's jobs: each takes the next that is free. It ends when the others' are done."""
    # -P, so that no file of the user's can hide a module.
    command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    quiet = subprocess.DEVNULL
    with TemporaryDirectory(prefix="vqa-fit-") as folder, ExitStack() as stack:
        # With their questions, which no other process then reads again.
        Path(folder, JOBS).write_bytes(pickle.dumps((torch.get_num_threads(), jobs)))
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [*command, folder],
                    stdin=subprocess.PIPE,
                    stdout=quiet,
                    stderr=quiet,
                    env=environment,
                )
            )
            for _ in range(others)
        ]
        yield from _claimed(jobs, folder)
        with doing("Waiting for the models on other cores"):
            for process in processes:
                process.wait()


def _claimed(jobs: Sequence[Job], folder: str) -> Iterator[Job]:
    for number, job in enumerate(jobs):
        with suppress(FileExistsError):
            Path(folder, str(number)).mkdir()
            yield job


def work() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threads, jobs = pickle.loads(Path(folder := sys.argv[1], JOBS).read_bytes())
    torch.set_num_threads(threads)
    ranks = Ranks(claim_device("cpu"))
    for job in _claimed(jobs, folder):
        train_job(job, ranks)
    os._exit(0)  # tearing torch down would hold `fit` up for a second


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, so no run stays locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
