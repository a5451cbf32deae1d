"""Scoring questions with one model or several. Validation, `eval` and `ask` all come here."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline.data.batching import ordered_plan
from pipeline.data.examples import Examples, Offered
from pipeline.errors import PipelineError
from pipeline.models.interface import Batch, Model, Output, apply
from pipeline.system.console import Progress
from pipeline.system.prefetch import prefetched

ABSENT = -1e4  # the logit of a choice that cannot be scored; twice that, of one that is not there


class Voice(NamedTuple):
    """A model with its view of the questions, and the weight of its logits in the sum."""

    model: Model
    examples: Examples
    weight: float = 1.0


class Scored(NamedTuple):
    rows: NDArray
    logits: Tensor  # (B, answers), or (B, choices) for questions that have them
    outputs: list[Output]
    batch: Batch  # the first voice's


class Predictions(NamedTuple):
    """For each question. A number counts among its choices if it has any; -1 is none."""

    best: NDArray[np.int64]
    runner_up: NDArray[np.int64]
    confidence: NDArray[np.float32]
    logits: Tensor | None  # of the rows that were to be kept, padded to one width


def batch_limits(model: Model, device: torch.device) -> tuple[int, int]:
    """The most questions, and the most images, to answer at once."""
    questions, images = (1024, 256) if device.type == "cuda" else (256, 32)
    images = max(1, images * 196 // max(196, math.prod(model.shape.grid or ())))  # large maps
    return images if model.shape.modulated else questions, images


def plan_for(voices: Sequence[Voice], device: torch.device, rows: NDArray) -> list[NDArray]:
    examples, limits = voices[0].examples, min(batch_limits(v.model, device) for v in voices)
    kinds = (rows[examples.has_choices[rows] == kind] for kind in (False, True))
    return [some[part] for some in kinds for part in ordered_plan(examples.image_of[some], *limits)]


def score_batches(
    voices: Sequence[Voice], device: torch.device, plan: Sequence[NDArray]
) -> Generator[Scored, None, None]:
    def offer(rows: NDArray) -> tuple[Offered, ...]:
        return tuple(voice.examples.offered(rows) for voice in voices)

    with closing(prefetched(offer, plan, device)) as offers:
        for rows, offered in zip(plan, offers, strict=True):
            outputs, each = [], []
            for (model, _, _), (batch, slots) in zip(voices, offered, strict=True):
                with torch.no_grad():
                    outputs.append(apply(model.eval(), model.shape, batch))
                each.append(_among(outputs[-1].logits.float(), slots))
            total = sum(voice.weight * logits for voice, logits in zip(voices, each, strict=True))
            lowest = reduce(torch.minimum, each)  # no weight may make an absent choice look real
            yield Scored(rows, lowest.where(lowest <= ABSENT, total), outputs, offered[0].batch)


def _among(logits: Tensor, slots: Tensor | None) -> Tensor:
    if slots is None:
        return logits
    chosen = logits.gather(1, slots.clamp(0, logits.shape[1] - 1))
    return chosen.masked_fill(slots >= logits.shape[1], ABSENT).masked_fill(slots < 0, 2 * ABSENT)


def chances(logits: Tensor, temperature: float, binary: bool) -> Tensor:
    """Binary cross-entropy learns each answer's own chance, so those need not sum to 1."""
    return (logits / temperature).sigmoid() if binary else (logits / temperature).softmax(-1)


def not_finite() -> PipelineError:
    return PipelineError(
        "The model's scores are not finite. Train a new run with a lower --set learning_rate, or "
        "with --set precision=fp32."
    )


def predict(
    voices: Sequence[Voice],
    device: torch.device,
    temperature: float = 1.0,
    share: slice = slice(None),
    keep: NDArray | None = None,
) -> Predictions:
    """Outside this process's `share` of the batches, numbers are -1 and all else is 0.

    `keep` lists, in order, the rows whose logits are wanted.
    """
    examples, kept = voices[0].examples, None
    plan = plan_for(voices, device, np.arange(len(examples)))[share]
    binary = examples.frozen.manifest.recipe.loss == "binary"
    if keep is not None:
        width = max(voices[0].model.shape.answers, *map(len, examples.choices(keep)))
        kept = torch.zeros(len(keep), width, device=device)
    ranked, sure = [], []
    with (
        Progress("Answering", sum(map(len, plan)), "questions") as progress,
        closing(score_batches(voices, device, plan)) as batches,
    ):
        for rows, logits, *_ in batches:
            best = logits.argmax(1, keepdim=True)
            rest = logits.scatter(1, best, 2 * ABSENT).max(1, keepdim=True)
            ranked.append(torch.cat([best, rest.indices.where(rest.values > ABSENT / 2, -1)], 1))
            chance = chances(logits, temperature, binary).gather(1, best)[:, 0]
            sure.append(chance.where(logits.isfinite().all(1), torch.nan))
            if keep is not None and kept is not None and (wanted := np.isin(rows, keep)).any():
                wide = functional.pad(logits, (0, width - logits.shape[1]), value=2 * ABSENT)
                kept[np.searchsorted(keep, rows[wanted])] = wide[np.flatnonzero(wanted)]
            progress.advance(len(rows))
    numbers, confidence = np.full((len(examples), 2), -1), np.zeros(len(examples), np.float32)
    if plan:
        rows = np.concatenate(plan)
        numbers[rows], confidence[rows] = (torch.cat(x).cpu().numpy() for x in (ranked, sure))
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
