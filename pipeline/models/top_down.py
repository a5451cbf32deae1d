"""Attention over locations, fusion and the classifier: the part that both papers share.

Anderson et al. 2018; equations 16-18 of Liu et al.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.grouping import Grouping
from pipeline.models.kernels.gated_scores import gated_scores

HIDDEN = 512
CENTRED_GAIN = 3.0  # makes up for what averaging over locations cancels
ANSWER_LENGTH = 3.0


class Related(NamedTuple):
    """ṽ = v + R v Wᵀ, kept in factors because the product is never needed."""

    R: Tensor  # (I, K, K)
    W: Tensor  # λ W_v: (C, C)


class GatedTanh(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, 2 * outputs)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = super().forward(x).chunk(2, -1)
        return value.tanh() * gate.sigmoid()


class LocationAttention(nn.Module):
    def __init__(self, channels: int, question_units: int) -> None:
        super().__init__()
        # f_a's matrix, split into the columns that meet the image and those that meet the question.
        self.f_a_image = nn.Linear(channels, 2 * HIDDEN, bias=False)
        self.f_a_question = nn.Linear(question_units, 2 * HIDDEN)
        self.W_I = nn.Linear(HIDDEN, 1, bias=False)

    def forward(
        self,
        v: Tensor,
        mask: Tensor | None,
        related: Related | None,
        q: Tensor,
        images: Grouping,
        noise: Tensor | float | None,
    ) -> tuple[Tensor, Tensor]:
        """Return v̂ (B, C) and the weights α (B, K)."""
        # Laid out so, the matrix gets its gradient from a product that is a third faster on a CPU.
        A = self.f_a_image.weight.to(v.dtype).T.contiguous()
        projected = v @ A  # (I, K, 2H): once an image, not once a question
        if related is not None:
            # Composing the two matrices first leaves v a constant, with no gradient to compute.
            through = v @ (related.W.T @ A)
            projected = torch.baddbmm(projected, related.R, through)
        s = gated_scores(projected, self.f_a_question(q), self.W_I.weight[0], images)  # eq. 16
        if mask is not None:
            s = s.masked_fill(~images.spread(mask), -torch.inf)
        alpha = s.softmax(-1)  # equation 17
        weights = images.pad(alpha)  # (I, G, K)
        attended = _pool(weights, v, images, noise)  # equation 18
        if related is not None:
            response = _pool(weights @ related.R, v, images, noise)
            attended = attended + functional.linear(response, related.W)
        return attended, alpha


def _pool(weights: Tensor, v: Tensor, images: Grouping, noise: Tensor | float | None) -> Tensor:
    """The weighted sum of the locations, as if each had noise of spread `noise`·√K added.

    Even weights average such noise away and sharp ones keep it, so attention narrows only where
    that pays. Without it, attention seeks out whatever identifies a training image.
    """
    pooled = images.unpad(weights @ v)  # (B, C)
    if noise is None:
        return pooled
    sharpness = (images.unpad(weights).float().square().sum(1, keepdim=True) * v.shape[1]).sqrt()
    return pooled + torch.randn(pooled.shape, device=v.device) * (noise * sharpness)


class AnswerVectors(nn.Module):
    """A part of the output matrix that like answers share: their word vectors times a projection.

    The model can express nothing new with it, but what it learns of one answer carries over.
    """

    vectors: Tensor

    def __init__(self, width: int, answers: int, units: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, units, bias=False)
        self.register_buffer("vectors", torch.zeros(answers, units))

    def fill(self, vectors: Tensor) -> None:
        self.vectors.copy_(ANSWER_LENGTH * functional.normalize(vectors - vectors.mean(0)))

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(self.project(hidden), self.vectors)


class TopDown(nn.Module):
    """With `channels` None there is no image, and the question is classified alone."""

    def __init__(
        self, channels: int | None, question_units: int, width: int, answers: int, dropout: float
    ) -> None:
        super().__init__()
        if channels is not None:
            self.attention = LocationAttention(channels, question_units)
            self.f_v = GatedTanh(channels, HIDDEN)
        self.gain = 1.0
        self.f_q = GatedTanh(question_units, HIDDEN)
        self.dropout = nn.Dropout(dropout)
        self.hidden, self.output = nn.Linear(HIDDEN, width), nn.Linear(width, answers)
        self.shared: AnswerVectors | None = None

    def expect_centred_features(self) -> None:
        """Centred features average to almost nothing, and f_v(0) = 0 would silence the question.

        With a bias, the model starts by answering from the question, and the image adjusts that.
        """
        self.gain = CENTRED_GAIN
        nn.init.ones_(self.f_v.bias[:HIDDEN])

    def forward(self, attended: Tensor | None, q: Tensor) -> Tensor:
        fused = self.f_q(self.dropout(q))
        if attended is not None:
            fused = fused * self.f_v(self.dropout(self.gain * attended))
        hidden = self.dropout(self.hidden(fused).relu())
        logits = self.output(hidden)
        return logits if self.shared is None else logits + self.shared(hidden)
