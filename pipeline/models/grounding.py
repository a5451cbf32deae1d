"""The light model's use of the encoder's own likeness between a question's words and the picture.

It needs few examples, because the encoder already knows where "the bus" is and what "red" is like.
B questions of N words or fewer, T words in all, K places, and D units that all of them share.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.interface import Batch, Grounds

KEYS, COMMONEST, SUMS = 16, 8, 10
# Gains that let a few hundred steps of Adam move these few weights far enough.
KEY_GAIN, WORD_GAIN, FAST_GAIN, POLARITY_GAIN, TRUST_GAIN = 0.05, 0.3, 3.0, 10.0, 0.3
LIKENESS_GAIN, FIRST_WEIGHT, QUESTION_GAIN = 2.5, 0.15, 0.1


class Grounding(nn.Module):
    """Answers that are like the places which the question names gain. So does "yes", or "no"."""

    def __init__(self, units: int, asked_units: int, question_units: int, answers: int) -> None:
        super().__init__()
        self.keys, self.query = nn.Linear(units, 1 + KEYS, False), nn.Linear(asked_units, KEYS)
        self.matters, self.weights = nn.Linear(units, 2), nn.Linear(question_units, 1 + SUMS)
        for parameter in (*self.matters.parameters(), *self.weights.parameters()):
            nn.init.zeros_(parameter)
        self.sharpness, self.usual = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(SUMS))
        # Which of the commonest answers mean yes and no, in whatever language.
        self.polarity = nn.Parameter(torch.zeros(min(COMMONEST, answers)))

    def forward(self, given: Grounds, batch: Batch, asked: Tensor, q: Tensor) -> Tensor:
        """What to add to the logits. `asked` is the question as it was read, and `q` its state."""
        images, pad = batch.images, batch.words.questions.pad
        # These shapes differ in every batch, and oneDNN would make new bfloat16 kernels for each.
        with torch.autocast(q.device.type, enabled=False):
            likeness = given.by_image.unpad(given.by_image.pad(given.words) @ given.places.mT)
            w = functional.layer_norm(given.words, given.words.shape[1:])
            trust, weights = self.weights(q.float()).split([1, SUMS], 1)

            query = batch.words.questions.spread(self.query(asked.float()))
            own, keys = self.keys(w).split([1, KEYS], 1)
            about = pad(own + KEY_GAIN * (keys * query).sum(1, True), -1e4).softmax(1)  # (B, N, 1)
            where = (about * pad(likeness[:, 1:])).sum(1) * (FAST_GAIN * self.sharpness).exp()
            seen = images.unpad(images.pad(where.softmax(1)) @ given.places[:, 1:])  # (B, D)

            first = FIRST_WEIGHT * (torch.arange(SUMS, device=q.device) < 2)
            weights = first + FAST_GAIN * self.usual + QUESTION_GAIN * weights
            is_there = (weights * self._sums(likeness, w, batch)).sum(1, True)
        logits = ((TRUST_GAIN * trust * seen) @ given.answers.T).float()
        logits[:, : len(self.polarity)] += POLARITY_GAIN * is_there * self.polarity
        return logits

    def _sums(self, likeness: Tensor, w: Tensor, batch: Batch) -> Tensor:
        """(B, SUMS): five ways to sum up how like the words are the whole, and its best places."""
        pad, count = batch.words.questions.pad, likeness.shape[1] - 1
        best = 2 * (likeness[:, 1:].logsumexp(1, True) - math.log(count)) - 0.3  # about 0 by chance
        each = pad(LIKENESS_GAIN * torch.cat([likeness[:, :1], best], 1))  # (B, N, 2)
        gate, chosen = (WORD_GAIN * self.matters(w)).chunk(2, 1)
        real = pad(torch.ones_like(gate))
        last = real - functional.pad(real[:, 1:], (0, 0, 0, 1))
        shares = (pad(gate.sigmoid()), pad(chosen, -1e4).softmax(1), last)
        extremes = (each.amax(1).clamp_min(0) - 1, each.amin(1).clamp_max(0) + 1)
        return torch.cat([*((each * share).sum(1) for share in shares), *extremes], 1)
