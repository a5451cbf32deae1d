"""Scoring questions with one model or several. Validation, `eval` and `ask` all come here."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline.data.batching import ordered_plan
from pipeline.data.examples import Examples
from pipeline.errors import PipelineError
from pipeline.models.ensemble import ABSENT, Ensemble, Offered
from pipeline.models.interface import Batch, Output
from pipeline.system.console import Progress
from pipeline.system.prefetch import prefetched


class Scored(NamedTuple):
    rows: NDArray
    logits: Tensor  # (B, answers), or (B, choices) for questions that have them
    outputs: list[Output]
    batch: Batch  # the first member's


class Predictions(NamedTuple):
    """For each question. A number counts among its choices if it has any; -1 is none."""

    best: NDArray[np.int64]
    runner_up: NDArray[np.int64]
    confidence: NDArray[np.float32]
    logits: Tensor | None  # of the rows that were to be kept, padded to one width


def batch_limits(model: Ensemble, device: torch.device) -> tuple[int, int]:
    """The most questions, and the most images, to answer at once."""
    questions, images = (1024, 256) if device.type == "cuda" else (256, 32)
    shapes = [member.shape for member in model.members]
    images = max(1, images * 196 // max(196, *(math.prod(shape.grid or ()) for shape in shapes)))
    return images if any(shape.modulated for shape in shapes) else questions, images


def plan_for(
    model: Ensemble, inputs: Sequence[Examples], device: torch.device, rows: NDArray
) -> list[NDArray]:
    """A batch's rows all have choices or have none, and are answered by the same members."""
    limits, examples = batch_limits(model, device), inputs[0]
    kind = examples.has_choices[rows].astype(int)
    for factors in (view.factors for view in inputs if view.factors is not None):
        kind = np.unique(2 * kind + (factors[rows] != 0), return_inverse=True)[1]
    kinds = (rows[kind == one] for one in np.unique(kind))
    return [some[part] for some in kinds for part in ordered_plan(examples.image_of[some], *limits)]


def score_batches(
    model: Ensemble, inputs: Sequence[Examples], device: torch.device, plan: Sequence[NDArray]
) -> Generator[Scored]:
    """`inputs` has each member's view of the questions."""

    def offer(rows: NDArray) -> tuple[Offered, *tuple[Offered | None, ...]]:
        first, *others = inputs
        return first.offered(rows), *(
            view.offered(rows) if view.factors is None or view.factors[rows].any() else None
            for view in others
        )

    model.eval()
    with closing(prefetched(offer, plan, device)) as offers:
        for rows, offered in zip(plan, offers, strict=True):
            with torch.no_grad():
                logits, outputs = model(offered)
            yield Scored(rows, logits, outputs, offered[0].batch)


def not_finite() -> PipelineError:
    return PipelineError(
        "The model's scores are not finite. Train a new run with a lower --set learning_rate, or "
        "with --set precision=fp32."
    )


def predict(
    model: Ensemble,
    inputs: Sequence[Examples],
    device: torch.device,
    share: slice = slice(None),
    keep: NDArray | None = None,
) -> Predictions:
    """Outside this process's `share` of the batches, numbers are -1 and all else is 0.

    `keep` lists, in order, the rows whose logits are wanted.
    """
    examples, kept = inputs[0], None
    plan = plan_for(model, inputs, device, np.arange(len(examples)))[share]
    if keep is not None:
        width = max(model.members[0].shape.answers, *map(len, examples.choices(keep)))
        kept = torch.zeros(len(keep), width, device=device)
    # Made first: small tensors that outlive a batch would pin the large blocks around them.
    count, start = sum(map(len, plan)), 0
    ranked = torch.empty(count, 2, dtype=torch.long, device=device)
    sure = torch.empty(count, dtype=torch.float32, device=device)
    with (
        Progress("Answering", count, "questions") as progress,
        closing(score_batches(model, inputs, device, plan)) as batches,
    ):
        for rows, logits, *_ in batches:
            best = logits.argmax(1, keepdim=True)
            rest = logits.scatter(1, best, 2 * ABSENT).max(1, keepdim=True)
            here = slice(start, start := start + len(rows))
            ranked[here] = torch.cat([best, rest.indices.where(rest.values > ABSENT / 2, -1)], 1)
            chance = model.probabilities(logits).gather(1, best)[:, 0]
            sure[here] = chance.where(logits.isfinite().all(1), torch.nan)
            if keep is not None and kept is not None and (wanted := np.isin(rows, keep)).any():
                wide = functional.pad(logits, (0, width - logits.shape[1]), value=2 * ABSENT)
                places = np.searchsorted(keep, rows[wanted])
                kept[places.tolist()] = wide[np.flatnonzero(wanted).tolist()]
            progress.advance(len(rows))
    numbers, confidence = np.full((len(examples), 2), -1), np.zeros(len(examples), np.float32)
    if plan:
        rows = np.concatenate(plan)
        numbers[rows], confidence[rows] = ranked.cpu().numpy(), sure.cpu().numpy()
    if np.isnan(confidence).any():
        raise not_finite()
    return Predictions(
        numbers[:, 0], numbers[:, 1], confidence, None if kept is None else kept.cpu()
    )


def answer_texts(examples: Examples, numbers: NDArray) -> list[str]:
    """Empty where a number is -1."""
    answers = [*examples.frozen.vocabulary.answers, ""]
    texts = [answers[number] for number in np.where(examples.has_choices, -1, numbers).tolist()]
    rows = np.flatnonzero(examples.has_choices)
    for row, choices in zip(rows, examples.choices(rows), strict=True):
        texts[row] = [*choices, ""][numbers[row]]
    return texts
