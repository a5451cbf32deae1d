"""Extraction on dask. A task is one whole shard; this process alone assigns and records them."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import count, islice
from pathlib import Path

import msgspec
import torch
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed, get_worker
from filelock import BaseFileLock, FileLock, Timeout

from pipeline.encoders.encoder import Encoder, auto_precision
from pipeline.encoders.spec import Extraction
from pipeline.encoders.stream import encode_batch, in_batches
from pipeline.errors import PipelineError, examples
from pipeline.extraction.compute import coded, finite_keys
from pipeline.pictures.decoding import Job, decode_batch, main_hidden
from pipeline.pictures.sources import Reader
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

    def precision(self, spec: Extraction) -> str:
        """What `auto` means on the workers, which may have GPUs that this machine lacks."""
        with self._client() as client:
            return client.submit(_precision, self.device, spec).result()

    def compute(
        self, spec: Extraction, jobs: Sequence[Job], writer: StoreWriter, progress: Progress
    ) -> dict[str, str]:
        """Add the jobs to the store. Return the reason for each name that failed."""
        size, reasons = writer.layout.shard_rows, dict[str, str]()
        layout = msgspec.structs.replace(writer.layout, identity=spec)
        waiting = (jobs[start : start + size] for start in range(0, len(jobs), size))
        with self._client() as client:
            running: dict[Future, tuple[int, Sequence[Job]]] = {}
            finished = as_completed(loop=client.loop)
            store = (writer.folder.absolute, layout, self.device)
            while True:
                # Enough shards wait to keep workers busy while this process syncs a record.
                room = SHARDS_PER_THREAD * max(1, sum(client.nthreads().values())) - len(running)
                for some in islice(waiting, max(0, room)):
                    shard = writer.assign(len(some))
                    # A partial, because dask would search a list of jobs for futures.
                    task = partial(_shard, *store, shard, some)
                    future = client.submit(task, pure=False, priority=-shard)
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
                client = stack.enter_context(
                    Client(target, timeout=CONNECT_SECONDS, set_as_default=False)
                )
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
            with (
                main_hidden(),
                LocalCluster(
                    n_workers=workers,
                    threads_per_worker=max(1, torch.get_num_threads() // workers),
                    # Without these, dask serves HTTP on every interface.
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    worker_dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    memory_limit=0,  # tasks hold one shard each, and nothing could be spilled
                    silence_logs=logging.CRITICAL,
                ) as cluster,
            ):
                yield cluster
        finally:  # dask sets OMP_NUM_THREADS=1 and more in this process too
            os.environ.clear()
            os.environ.update(environment)


def _precision(device: str, spec: Extraction) -> str:
    return auto_precision(choose_device(device), spec)


_loading, _of_thread = threading.Lock(), threading.local()


@cache
def _slot(folder: Path) -> tuple[int, BaseFileLock]:
    """The lowest number that no other worker on this machine holds, until this process ends."""
    for number in count():
        with suppress(Timeout):
            lock = FileLock(folder / f"pipeline-gpu-{number}.lock", thread_local=False)
            lock.acquire(blocking=False)
            return number, lock
    raise AssertionError


def worker_device(device: str, scratch: Path) -> str:
    """Workers that share a machine's scratch folder take its GPUs in turn."""
    if device not in ("auto", "cuda") or choose_device(device).type != "cuda":
        return device
    return f"cuda:{_slot(scratch)[0] % torch.cuda.device_count()}"


@lru_cache(maxsize=1)
def _loaded(address: str, described: bytes, device: str) -> tuple[Folder, Encoder]:
    """Once for each worker process."""
    folder, spec = open_folder(address), msgspec.json.decode(described, type=Extraction)
    if not is_store(folder):
        raise PipelineError(
            f"A worker cannot see the store {address}. Every worker needs the images and the store "
            "at the same paths as this machine."
        )
    where = claim_device(worker_device(device, Path(get_worker().local_directory).parent))
    return folder, Encoder(spec, stored_weights(folder, spec), where)


def _shard(
    address: str, layout: Layout, device: str, shard: int, jobs: Sequence[Job]
) -> tuple[Record | None, dict[str, str]]:
    with _loading:
        folder, encoder = _loaded(address, msgspec.json.encode(layout.identity), device)
    # Kept between tasks, which come in order, so that a table is not read again from its start.
    reader = vars(_of_thread).setdefault("reader", Reader())
    rows, reasons, finish = [], dict[str, str](), partial(coded, storage=encoder.spec.storage)
    torch.set_num_threads(1)  # each of the worker's threads has a shard of its own
    for some in in_batches(jobs, encoder, reader):
        batch = encode_batch(decode_batch(some, encoder.spec), encoder, finish)
        rows += [] if batch.features is None else list(rows_of(finite_keys(batch), batch.features))
        reasons |= batch.reasons
    return write_shard(folder, layout, shard, rows) if rows else None, reasons
