"""Many pictures through an encoder, at the machine's full rate and in bounded memory."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.encoders.encoder import Encoder
from pipeline.pictures.decoding import Decoded, Job, decode_ahead, decode_batch, loaded
from pipeline.pictures.sources import Reader
from pipeline.system.prefetch import on_each_core, using_threads

# Images of 224 px in one batch. A CPU is fastest while a batch's maps stay in its cache.
CPU_BATCH, GPU_BATCH, LARGEST_BATCH = 4, 64, 64


class Encoded[Features](NamedTuple):
    jobs: list[Job]  # those that gave pixels, in order
    features: Features | None  # None when none did
    reasons: dict[str, str]  # by name, for the others


def encode_all[Features](
    jobs: Sequence[Job], encoder: Encoder, finish: Callable[[Tensor], Features]
) -> Generator[Encoded[Features]]:
    """A batch at a time, in order. `finish` is given its (I, K, C) on the thread that made them."""
    cores, batches = torch.get_num_threads(), in_batches(jobs, encoder, Reader())
    decode = partial(decode_batch, spec=encoder.spec)
    each = partial(encode_batch, encoder=encoder, finish=finish)
    if encoder.device.type == "cpu":  # decoding then overlaps the network
        count = -(-len(jobs) // _batch_size(encoder))
        yield from on_each_core(lambda batch: each(decode(batch)), batches, count, encoder.device)
        return
    # The cores only decode. cuDNN would plan every layer again for each thread that called it.
    with closing(decode_ahead(decode, batches, len(jobs), cores)) as decoded:
        for batch in decoded:
            with using_threads(1):  # not across the yield, where another encoder counts the cores
                encoded = each(batch)
            yield encoded


def in_batches(jobs: Sequence[Job], encoder: Encoder, reader: Reader) -> Iterator[list[Job]]:
    size = _batch_size(encoder)
    for start in range(0, len(jobs), size):
        yield [loaded(job, reader) for job in jobs[start : start + size]]


def encode_batch[Features](
    batch: Decoded, encoder: Encoder, finish: Callable[[Tensor], Features]
) -> Encoded[Features]:
    if batch.pixels is None:
        return Encoded([], None, batch.reasons)
    return Encoded(batch.jobs, finish(encoder(batch.pixels)), batch.reasons)


def _batch_size(encoder: Encoder) -> int:
    size = CPU_BATCH if encoder.device.type == "cpu" else GPU_BATCH
    size = max(1, min(LARGEST_BATCH, int(size * (224 / encoder.spec.size) ** 2)))
    # A power of two divides a full shard, so workers make the same batches as one process does.
    return 1 << (size.bit_length() - 1)
