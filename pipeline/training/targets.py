"""What the model should answer, and the loss."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline.models.grouping import unroll
from pipeline.models.interface import NEVER, Batch
from pipeline.questions.table import distinct, flat_answers
from pipeline.scoring.accuracy import by_votes, soft_score
from pipeline.text.vocabulary import Vocabulary


class BatchTargets(NamedTuple):
    cells: Tensor  # places in the flattened (B, answers) logits
    weights: Tensor  # the target at each of them
    counted: Tensor  # (B,) 1 for a question, 0 for filler
    scale: Tensor  # (1,) from the summed loss to the one that is minimised


class TrainBatch(NamedTuple):
    batch: Batch
    wanted: BatchTargets


class Targets:
    """For each question, the few answers that count, with their weights."""

    def __init__(self, table: pa.Table, vocabulary: Vocabulary, loss: str) -> None:
        self._binary = loss == "binary"
        self._classes = classes = len(vocabulary.answers)
        flat, owner = flat_answers(table)
        spellings, spelling_of = distinct(flat)
        number = vocabulary.answer_numbers(spellings)[spelling_of]
        pairs, matches = np.unique((owner * classes + number)[number >= 0], return_counts=True)
        question, self._answers = np.divmod(pairs, classes)
        if self._binary:
            weights = soft_score(matches, np.bincount(owner)[question], by_votes(table)[question])
        else:
            weights = matches / np.bincount(question, matches)[question]
        self._weights = weights.astype(np.float32)
        self._counts = np.bincount(question, minlength=len(table))
        self._starts = np.cumsum(self._counts) - self._counts
        #: The questions with an answer that the model can give.
        self.learnable = np.flatnonzero(self._counts)

    def prior(self) -> Tensor:
        """The logits of a model that knows only how common each answer is."""
        totals = np.bincount(self._answers, self._weights, self._classes)
        share = torch.from_numpy(totals / len(self.learnable)).float()
        return (
            share.logit(eps=1e-6).masked_fill_(share == 0, NEVER)
            if self._binary
            else share.log().clamp_min_(NEVER)
        )

    def wanted(self, rows: NDArray, scale: float = 1) -> BatchTargets:
        owner, position = unroll(self._counts[rows])
        entries = self._starts[rows][owner] + position
        cells, weights = owner * self._classes + self._answers[entries], self._weights[entries]
        parts = (cells, weights, np.ones(len(rows), np.float32), np.array([scale], np.float32))
        return BatchTargets(*map(torch.from_numpy, parts))

    def loss(self, logits: Tensor, wanted: BatchTargets) -> Tensor:
        """Summed over the questions, and not yet scaled."""
        logits = logits[: len(wanted.counted)].float()
        # Both losses are a term of the logits alone, less the target's product with them.
        alone = functional.softplus(logits).sum(1) if self._binary else logits.logsumexp(1)
        chosen = logits.flatten().index_select(0, wanted.cells)
        return alone @ wanted.counted - chosen @ wanted.weights
