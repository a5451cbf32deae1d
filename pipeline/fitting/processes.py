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
from typing import Any

import numpy as np
import torch

from pipeline.system.console import doing
from pipeline.system.devices import claim_device, release_freed_memory
from pipeline.system.memo import MOST_BYTES
from pipeline.training.distributed import Ranks
from pipeline.training.start import Job
from pipeline.training.train import train_job

JOBS, ARRAYS = "jobs", "arrays"
# In bytes: what the other processes may take together, and about what each takes.
MEMORY, PROCESS, QUESTION, PICTURE = 3.2e9, 7e8, 1e3, 6e4


def affordable(questions: int, pictures: int) -> int:
    """How many other processes fit in MEMORY."""
    remembered = min(pictures * PICTURE, 2 * MOST_BYTES)  # for training, and for validation
    return int(MEMORY // (PROCESS + questions * QUESTION + remembered))


def shared_out(jobs: Sequence[Job], others: int) -> Generator[Job]:
    """This process's jobs: each takes the next that is free. It ends when the others' are done."""
    # -P, so that no file of the user's can hide a module.
    command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    quiet = subprocess.DEVNULL
    with TemporaryDirectory(prefix="vqa-fit-") as folder, ExitStack() as stack:
        # With their questions, which no other process then reads again.
        _save((torch.get_num_threads(), jobs), Path(folder))
        release_freed_memory()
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


def _save(value: object, folder: Path) -> None:
    """Arrays go apart, so that a process maps them, and holds only those that it reads."""
    sizes = []
    with (folder / ARRAYS).open("wb") as file:

        def put(array: pickle.PickleBuffer) -> None:
            sizes.append((file.tell(), file.write(array.raw())))
            file.write(bytes(-file.tell() % 64))

        rest = pickle.dumps(value, 5, buffer_callback=put)
    (folder / JOBS).write_bytes(pickle.dumps((rest, sizes)))


def _load(folder: Path) -> Any:
    rest, sizes = pickle.loads((folder / JOBS).read_bytes())
    whole = np.memmap(folder / ARRAYS, mode="c").data
    return pickle.loads(rest, buffers=[whole[start : start + size] for start, size in sizes])


def _claimed(jobs: Sequence[Job], folder: str) -> Iterator[Job]:
    for number, job in enumerate(jobs):
        with suppress(FileExistsError):
            Path(folder, str(number)).mkdir()
            yield job


def work() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threads, jobs = _load(Path(folder := sys.argv[1]))
    torch.set_num_threads(threads)
    ranks = Ranks(claim_device("cpu"))
    for job in _claimed(jobs, folder):
        train_job(job, ranks)
    os._exit(0)  # tearing torch down would hold `fit` up for a second


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, so no run stays locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
