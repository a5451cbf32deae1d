"""From new pictures to their features under each of a run's encoders."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain

import torch

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.spec import Extraction
from pipeline.encoders.stream import encode_all
from pipeline.pictures.decoding import Job, decode_batch, loaded
from pipeline.pictures.sources import Reader
from pipeline.store.coding import Coded, encode
from pipeline.system.prefetch import map_tensors

Features = tuple[Coded, ...]  # one picture's, under each encoder
NO_FEATURES = Coded(torch.empty(0), None)  # for a model that does not look


def encode_pictures(
    pictures: Sequence[Job], specs: Sequence[Extraction], encoders: Sequence[Encoder | None]
) -> Generator[Features | str]:
    """In order: each picture's features, rounded as in a store, or why it cannot be used."""
    if not pictures:
        return
    # Failures are reported by name, and pictures from memory have none of their own.
    jobs = [job._replace(name=str(at)) for at, job in enumerate(pictures)]
    streams = list[Iterator[Coded | str]]()
    with ExitStack() as stack:
        for spec, encoder in zip(specs, encoders, strict=True):
            stream = _encoded(jobs, encoder) if encoder else _checked(jobs, spec)
            streams.append(chain([next(stack.enter_context(closing(stream)))], stream))
        for parts in zip(*streams, strict=True):
            features = tuple(part for part in parts if not isinstance(part, str))
            yield next((part for part in parts if isinstance(part, str)), features)


def _encoded(jobs: Sequence[Job], encoder: Encoder) -> Generator[Coded | str]:
    names = (job.name for job in jobs)
    with closing(encode_all(jobs, encoder, partial(_rounded, spec=encoder.spec))) as batches:
        for good, features, reasons in batches:
            found = dict(zip((job.name for job in good), features or (), strict=True)) | reasons
            yield from (found[next(names)] for _ in found)


def _rounded(features: torch.Tensor, spec: Extraction) -> list[Coded]:
    return list(map_tensors(torch.Tensor.cpu, encode(features, spec.storage)).split(1))


def _checked(jobs: Sequence[Job], spec: Extraction) -> Generator[Coded | str]:
    """For a model that does not look. A bad picture still marks its rows."""
    reader = Reader()
    for job in jobs:
        yield decode_batch([loaded(job, reader)], spec).reasons.get(job.name, NO_FEATURES)
