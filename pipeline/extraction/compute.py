"""From image files to coded features. One process and dask's workers share this."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.encoders.encoder import Encoder
from pipeline.errors import PipelineError, examples
from pipeline.extraction.decoding import Decoded, Job, decode_ahead, decode_batch
from pipeline.store.coding import Coded, encode
from pipeline.store.writer import StoreWriter
from pipeline.system.console import Progress
from pipeline.system.prefetch import map_tensors
from pipeline.system.threads import map_ahead

# Images of 224 px in one batch. A CPU is fastest while a batch's maps stay in its cache.
CPU_BATCH, GPU_BATCH, LARGEST_BATCH = 4, 64, 64


class Computed(NamedTuple):
    keys: list[str]
    coded: Coded | None  # None when no image could be decoded
    reasons: dict[str, str]  # by key, for those that could not


def in_batches(jobs: Sequence[Job], encoder: Encoder) -> list[Sequence[Job]]:
    size = GPU_BATCH if encoder.device.type == "cuda" else CPU_BATCH
    size = max(1, min(LARGEST_BATCH, int(size * (224 / encoder.spec.size) ** 2)))
    # A power of two divides a full shard, so workers make the same batches as one process does.
    size = 1 << (size.bit_length() - 1)
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def compute_batch(jobs: Sequence[Job], encoder: Encoder) -> Computed:
    """From files to codes, on one core.

    A thread for each core then overlaps decoding with the network, and no core waits for another
    at the end of each layer.
    """
    return _encode(_decoder(encoder)(jobs), encoder)


def _decoder(encoder: Encoder) -> Callable[[Sequence[Job]], Decoded]:
    return partial(decode_batch, spec=encoder.spec)


def _encode(batch: Decoded, encoder: Encoder) -> Computed:
    decoded, pixels, reasons = batch
    if pixels is None:
        return Computed([], None, reasons)
    torch.set_num_threads(1)
    coded = map_tensors(Tensor.cpu, encode(encoder(pixels), encoder.spec.storage))
    if bad := [job.name for job, ok in zip(decoded, coded.finite(), strict=True) if not ok]:
        raise PipelineError(
            f"The features of {examples(bad)} are not finite, so extraction stopped; finished "
            "shards are kept. Check the weights, or extract into a new store with "
            "--precision fp32 and --storage uint8."
        )
    return Computed([job.key for job in decoded], coded, reasons)


def _results(
    batches: list[Sequence[Job]], encoder: Encoder, cores: int
) -> Generator[Computed, None, None]:
    if encoder.device.type != "cuda":
        yield from map_ahead(partial(compute_batch, encoder=encoder), batches, cores, 2 * cores)
        return
    # The cores only decode. cuDNN would plan every layer again for each thread that called it.
    with closing(decode_ahead(_decoder(encoder), batches, cores)) as decoded:
        yield from (_encode(batch, encoder) for batch in decoded)


def compute_here(
    encoder: Encoder, jobs: Sequence[Job], writer: StoreWriter, progress: Progress
) -> dict[str, str]:
    """Add the jobs to the store. Return the reason for each key that failed."""
    cores, reasons = torch.get_num_threads(), dict[str, str]()
    results = _results(in_batches(jobs, encoder), encoder, cores)
    try:
        with closing(results):
            for keys, coded, failures in results:
                if coded is not None:
                    writer.add(keys, coded)
                reasons |= failures
                progress.advance(len(keys) + len(failures))
    finally:
        torch.set_num_threads(cores)
    writer.flush()
    return reasons
