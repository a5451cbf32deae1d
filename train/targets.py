"""What the model should answer, and the loss."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline.accuracy import soft_score
from pipeline.models.grouping import unroll
from pipeline.questions.table import distinct, flat_answers
from pipeline.vocabulary import Vocabulary


class Targets:
    """For each question, the few answers that count, with their weights."""

    def __init__(self, table: pa.Table, vocabulary: Vocabulary, loss: str) -> None:
        self._binary, classes = loss == "binary", len(vocabulary.answers)
        flat, owner = flat_answers(table)
        spellings, spelling_of = distinct(flat)
        number = vocabulary.answer_numbers(spellings)[spelling_of]
        pairs, matches = np.unique((owner * classes + number)[number >= 0], return_counts=True)
        question, self._answers = np.divmod(pairs, classes)
        if self._binary:
            weights = soft_score(matches, np.bincount(owner)[question])
        else:
            weights = matches / np.bincount(question, matches)[question]
        self._weights = weights.astype(np.float32)
        self._counts = np.bincount(question, minlength=len(table))
        self._starts = np.cumsum(self._counts) - self._counts
        #: The questions with an answer that the model can give.
        self.learnable = np.flatnonzero(self._counts)

    def prior(self) -> Tensor:
        """The logits of a model that knows only how common each answer is."""
        share = torch.from_numpy(np.bincount(self._answers, self._weights) / len(self.learnable))
        return share.logit(eps=1e-6) if self._binary else share.log()

    def loss(self, logits: Tensor, rows: NDArray) -> Tensor:
        """Summed over the questions."""
        owner, position = unroll(self._counts[rows])
        entries = self._starts[rows][owner] + position
        parts = (owner * logits.shape[1] + self._answers[entries], self._weights[entries])
        cells, weights = (torch.from_numpy(p).to(logits.device, non_blocking=True) for p in parts)
        logits = logits.float()
        # Both losses are a term of the logits alone, less the target's product with them.
        alone = functional.softplus(logits) if self._binary else logits.logsumexp(1)
        return alone.sum() - logits.flatten().index_select(0, cells) @ weights
