"""Extraction on dask. A task is one whole shard; this process alone assigns and records them."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice

import msgspec
import torch
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed, get_worker

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, examples
from pipeline.extraction.compute import compute_batch, in_batches
from pipeline.extraction.decoding import Job
from pipeline.extraction.plan import auto_precision
from pipeline.store.catalogue import Record
from pipeline.store.folder import Folder, open_folder
from pipeline.store.layout import Layout, is_store
from pipeline.store.reader import stored_weights
from pipeline.store.shards import rows_of, write_shard
from pipeline.store.writer import StoreWriter
from pipeline.system.console import Progress, say
from pipeline.system.devices import choose_device, claim_device

CONNECT_SECONDS = 15
SHARDS_PER_THREAD = 6


@dataclass(frozen=True)
class Cluster:
    workers: int | None  # to start on this machine
    scheduler: str | None  # or the address of one that is running
    device: str

    def precision(self) -> str:
        """What `auto` means on the workers, which may have GPUs that this machine lacks."""
        with self._client() as client:
            return client.submit(_precision, self.device).result()

    def compute(
        self, jobs: Sequence[Job], writer: StoreWriter, progress: Progress
    ) -> dict[str, str]:
        """Add the jobs to the store. Return the reason for each key that failed."""
        size, reasons = writer.layout.shard_rows, dict[str, str]()
        waiting = (jobs[start : start + size] for start in range(0, len(jobs), size))
        with self._client() as client:
            running: dict[Future, tuple[int, Sequence[Job]]] = {}
            finished = as_completed(loop=client.loop)
            store = (writer.folder.absolute, writer.layout, self.device)
            while True:
                # Enough shards wait to keep workers busy while this process syncs a record.
                room = SHARDS_PER_THREAD * max(1, sum(client.nthreads().values())) - len(running)
                for some in islice(waiting, max(0, room)):
                    shard = writer.assign(len(some))
                    # A partial, because dask would search a list of jobs for futures.
                    future = client.submit(partial(_shard, *store, shard, some), pure=False)
                    running[future] = shard, some
                    finished.add(future)
                if not running:
                    return reasons
                future = next(finished)
                shard, some = running.pop(future)
                try:
                    record, failures = future.result()
                except (KilledWorker, CancelledError) as error:
                    raise PipelineError(
                        f"The cluster lost the shard of {examples([j.name for j in some], 2)}: its "
                        "workers died repeatedly, or the scheduler went away. Check their memory "
                        "and logs. Finished shards are kept: the same command continues."
                    ) from error
                if record is not None:
                    writer.record(shard, record)
                reasons |= failures
                progress.advance(len(some))

    @contextmanager
    def _client(self) -> Iterator[Client]:
        with ExitStack() as stack:
            target = self.scheduler or stack.enter_context(self._local())
            try:
                client = stack.enter_context(Client(target, timeout=CONNECT_SECONDS))
            except (OSError, ValueError) as error:
                raise PipelineError(
                    f"No dask scheduler answers at {self.scheduler} ({error}). Check the address, "
                    "or use --workers N."
                ) from error
            if not client.nthreads():
                say("Waiting for a worker to join the scheduler.")
                client.wait_for_workers(1)
            yield client

    @contextmanager
    def _local(self) -> Iterator[LocalCluster]:
        workers, environment = self.workers or 1, dict(os.environ)
        if choose_device(self.device).type == "cuda":
            workers = min(workers, torch.cuda.device_count())
        try:
            with LocalCluster(
                n_workers=workers,
                threads_per_worker=max(1, torch.get_num_threads() // workers),
                # Without these, dask serves HTTP on every interface.
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # tasks hold one shard each, and nothing could be spilled
                silence_logs=logging.CRITICAL,
            ) as cluster:
                yield cluster
        finally:  # dask sets OMP_NUM_THREADS=1 and more in this process too
            os.environ.clear()
            os.environ.update(environment)


def _precision(device: str) -> str:
    return auto_precision(choose_device(device))


_loading = threading.Lock()


@lru_cache(maxsize=1)
def _loaded(address: str, described: bytes, device: str) -> tuple[Folder, Encoder]:
    """Once for each worker process. A local cluster's workers are named 0, 1, ..."""
    folder, name = open_folder(address), get_worker().name
    if device in ("auto", "cuda") and torch.cuda.is_available() and isinstance(name, int):
        device = f"cuda:{name % torch.cuda.device_count()}"
    if not is_store(folder):
        raise PipelineError(
            f"A worker cannot see the store {address}. Every worker needs the images and the store "
            "at the same paths as this machine."
        )
    identity = msgspec.json.decode(described, type=Extraction)
    return folder, Encoder(identity, stored_weights(folder, identity), claim_device(device))


def _shard(
    address: str, layout: Layout, device: str, shard: int, jobs: Sequence[Job]
) -> tuple[Record | None, dict[str, str]]:
    with _loading:
        folder, encoder = _loaded(address, msgspec.json.encode(layout.identity), device)
    rows, reasons = [], dict[str, str]()
    for batch in in_batches(jobs, encoder):
        keys, coded, failures = compute_batch(batch, encoder)
        rows += [] if coded is None else list(rows_of(keys, coded))
        reasons |= failures
    return write_shard(folder, layout, shard, rows) if rows else None, reasons
