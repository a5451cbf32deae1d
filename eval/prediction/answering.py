"""Answering a journal's questions, with each picture encoded once and at extraction's rate."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby

import torch

from eval.prediction.inputs import Pictures
from eval.prediction.journal import Journal, Outcome, Question
from pipeline.encoders.decoding import Job, decode_batch, loaded
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.sources import Reader
from pipeline.encoders.spec import Extraction
from pipeline.encoders.stream import encode_all
from pipeline.runs.answering import batch_limits
from pipeline.runs.manifest import checksum, encode
from pipeline.runs.predictor import UNSEEN, Seen, TrainedRun, rounded
from pipeline.store.coding import Coded
from pipeline.system.console import Progress
from pipeline.system.tensors import quick_hash

DIGITS = 6


def fingerprint(model: TrainedRun) -> str:
    """It changes whenever the run's answers may have."""
    members = [[encode(run.manifest), weight] for run, weight in model.members]
    weights = [quick_hash(network.state_dict()) for network in model.models]
    return checksum([members, weights, model.temperature])


def answer_all(
    model: TrainedRun, journal: Journal, pictures: Pictures, numbers: Sequence[int], count: int
) -> None:
    """`numbers` and `count` are what the journal's plan gave."""
    jobs = [Job(pictures.names[number], pictures.sources[number]) for number in numbers]
    most_questions, most_pictures = batch_limits(model.network, model.device)
    if model.device.type == "cpu":  # the encoder's threads work only a few batches ahead
        most_pictures = min(most_pictures, 4 * torch.get_num_threads())
    held: list[tuple[Seen, Question]] = []
    with Progress("Answering", count, "questions") as progress, closing(_seen(model, jobs)) as each:

        def flush() -> None:
            _answer(model, journal, held)
            progress.advance(len(held))
            held.clear()

        by_picture = groupby(journal.waiting(), lambda question: question.picture)
        for at, (job, seen, (_, questions)) in enumerate(zip(jobs, each, by_picture, strict=True)):
            for question in questions:
                if isinstance(seen, str):
                    error = f"Cannot use the image {job.name}: {seen}."
                    journal.add(question.key, Outcome(error=error))
                    progress.advance(1)
                    continue
                held.append((seen, question))
                if len(held) >= most_questions:
                    flush()
            if (at + 1) % most_pictures == 0:
                flush()
        flush()


def _answer(model: TrainedRun, journal: Journal, held: Sequence[tuple[Seen, Question]]) -> None:
    seen, asked = [one for one, _ in held], [question for _, question in held]
    found = model.answer(seen, [q.text for q in asked], [q.choices for q in asked], top=2)
    for question, explained in zip(asked, found, strict=True):
        row = explained.as_row()
        row["confidence"] = row["confidence"] and round(row["confidence"], DIGITS)
        journal.add(question.key, Outcome(**row, unscored=bool(explained.unscored)))
    journal.save()


def _seen(model: TrainedRun, jobs: Sequence[Job]) -> Generator[Seen | str, None, None]:
    """Each picture under all the run's encoders, or the reason why it cannot be used."""
    if not jobs:
        return
    with ExitStack() as stack:
        streams = [
            stack.enter_context(
                closing(_features(jobs, encoder) if encoder else _checked(jobs, spec))
            )
            for spec, encoder in zip(model.specs, model.encoders, strict=True)
        ]
        for parts in zip(*streams, strict=True):
            features = tuple(part for part in parts if not isinstance(part, str))
            yield next((part for part in parts if isinstance(part, str)), Seen(features))


def _features(jobs: Sequence[Job], encoder: Encoder) -> Generator[Coded | str, None, None]:
    names: Iterator[str] = (job.name for job in jobs)
    with closing(encode_all(jobs, encoder, partial(rounded, spec=encoder.spec))) as batches:
        for good, features, reasons in batches:
            found = dict(zip((job.name for job in good), features or (), strict=True)) | reasons
            yield from (found[next(names)] for _ in found)


def _checked(jobs: Sequence[Job], spec: Extraction) -> Generator[Coded | str, None, None]:
    """For a model that does not look. A bad picture still marks its rows."""
    reader = Reader()
    for job in jobs:
        yield decode_batch([loaded(job, reader)], spec).reasons.get(job.name, UNSEEN)
