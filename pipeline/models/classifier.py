"""The last layer, in which like answers share what they learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional

ANSWER_LENGTH = 3.0
RARE_SHARE = 0.25


def scaled_answers(vectors: Tensor, trained: Tensor) -> Tensor:
    """Centre answers' vectors on those of the `trained` answers, and give all one length."""
    return ANSWER_LENGTH * functional.normalize(vectors - trained.mean(0))


class AnswerVectors(nn.Module):
    """A part of the output matrix that like answers share: their vectors times a projection.

    The model can express nothing new with it, but what it learns of one answer carries over.
    """

    vectors: Tensor

    def __init__(self, width: int, answers: int, units: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, units, bias=False)
        self.register_buffer("vectors", torch.zeros(answers, units))

    def forward(self, hidden: Tensor, new: Tensor | None) -> Tensor:
        vectors = self.vectors if new is None else torch.cat([self.vectors, new])
        return functional.linear(self.project(hidden), vectors)


def with_new_answers(logits: Tensor, count: int) -> Tensor:
    """Append logits for answers that were never trained: those of a typical rare answer."""
    rare = logits[:, -max(1, int(RARE_SHARE * logits.shape[1])) :]  # they go by frequency
    return torch.cat([logits, rare.mean(1, keepdim=True).expand(-1, count)], 1)


def classify(
    hidden: Tensor,
    output: nn.Linear,
    shared: AnswerVectors | None,
    new: Tensor | None,
    untrained: Tensor | None = None,
) -> Tensor:
    """Answers that are `untrained` are scored as new ones are."""
    logits = output(hidden)
    if untrained is not None:
        rank = (~untrained).cumsum(0)
        rare = ~untrained & (rank > (1 - RARE_SHARE) * rank[-1])
        logits = torch.where(untrained, (logits * rare).sum(1, keepdim=True) / rare.sum(), logits)
    if shared is None:
        return logits
    return (logits if new is None else with_new_answers(logits, len(new))) + shared(hidden, new)
