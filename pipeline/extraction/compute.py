"""From pictures to a store's rows, in this process."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from torch import Tensor

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.stream import Encoded, encode_all
from pipeline.errors import PipelineError, examples
from pipeline.pictures.decoding import Job
from pipeline.store.coding import Coded, encode
from pipeline.store.writer import StoreWriter
from pipeline.system.console import Progress
from pipeline.system.prefetch import map_tensors


def coded(features: Tensor, storage: str) -> Coded:
    return map_tensors(Tensor.cpu, encode(features, storage))


def finite_keys(batch: Encoded[Coded]) -> list[str]:
    """The batch's keys, once its features are known to be numbers."""
    finite: list[bool] = [] if batch.features is None else batch.features.finite().tolist()
    if bad := [job.name for job, ok in zip(batch.jobs, finite, strict=True) if not ok]:
        raise PipelineError(
            f"The features of {examples(bad)} are not finite, so extraction stopped; finished "
            "shards are kept. Check the weights, or extract into a new store with "
            "--precision fp32 and --storage uint8."
        )
    return [job.key for job in batch.jobs]


def compute_here(
    encoder: Encoder, jobs: Sequence[Job], writer: StoreWriter, progress: Progress
) -> dict[str, str]:
    """Add the jobs to the store. Return the reason for each name that failed."""
    reasons, finish = dict[str, str](), partial(coded, storage=encoder.spec.storage)
    with closing(encode_all(jobs, encoder, finish)) as batches:
        for batch in batches:
            if batch.features is not None:
                writer.add(finite_keys(batch), batch.features)
            reasons |= batch.reasons
            progress.advance(len(batch.jobs) + len(batch.reasons))
    writer.flush()
    return reasons
