"""Attention over locations, fusion and the classifier: the part that both papers share.

Anderson et al. 2018; equations 16-18 of Liu et al.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.resnet.attention import Condition
from pipeline.models.classifier import AnswerVectors, classify
from pipeline.models.grouping import Grouping
from pipeline.models.interface import Batch, Model, Output, Shape, Start, WordVectors, arithmetic
from pipeline.models.kernels.gated_scores import gated_scores
from pipeline.models.locations import Locations
from pipeline.settings import ModelSettings

HIDDEN = 512
CENTRED_GAIN = 3.0  # makes up for what averaging over locations cancels
CACHED_VALUES = 1 << 20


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
        attended = pool(weights, v, images, noise)  # equation 18
        if related is not None:
            response = pool(weights @ related.R, v, images, noise)
            attended = attended + functional.linear(response, related.W)
        return attended, alpha


def pool(weights: Tensor, v: Tensor, images: Grouping, noise: Tensor | float | None) -> Tensor:
    """Weights (I, G, ..., K) to sums (B, ..., C), as if each location had noise of `noise`·√K.

    Even weights average such noise away and sharp ones keep it, so attention narrows only where
    that pays. Without it, attention seeks out whatever identifies a training image.
    """
    pooled = images.unpad((weights.flatten(1, -2) @ v).unflatten(1, weights.shape[1:-1]))
    if noise is None:
        return pooled
    sharpness = (images.unpad(weights).float().square().sum(-1, keepdim=True) * v.shape[1]).sqrt()
    return pooled + torch.randn(pooled.shape, device=v.device) * (noise * sharpness)


class TopDown(nn.Module):
    """With `channels` None there is no image, and the question is classified alone."""

    def __init__(
        self, channels: int | None, question_units: int, settings: ModelSettings, shape: Shape
    ) -> None:
        super().__init__()
        width, centred = settings.classifier_width, settings.normalize == "standard"
        if channels is not None:
            self.attention = LocationAttention(channels, question_units)
            self.f_v = GatedTanh(channels, HIDDEN)
            if centred:
                # Centred features average to almost nothing, and f_v(0) = 0 would silence the
                # question. With a bias, the model starts from the question, and the image adjusts.
                nn.init.ones_(self.f_v.bias[:HIDDEN])
        self.gain = CENTRED_GAIN if centred else 1.0
        self.f_q = GatedTanh(question_units, HIDDEN)
        self.dropout = nn.Dropout(settings.dropout)
        self.hidden, self.output = nn.Linear(HIDDEN, width), nn.Linear(width, shape.answers)
        self.shared = None
        if settings.answer_vectors:
            self.shared = AnswerVectors(width, shape.answers, shape.word_units)

    def forward(self, attended: Tensor | None, q: Tensor, new_answers: Tensor | None) -> Tensor:
        fused = self.f_q(self.dropout(q))
        if attended is not None:
            fused = fused * self.f_v(self.dropout(self.gain * attended))
        hidden = self.dropout(self.hidden(fused).relu())
        return classify(hidden, self.output, self.shared, new_answers)


class TopDownModel(Model):
    """Both papers' models, which differ in their question encoder and their visual relations."""

    reads: ClassVar[tuple[str, ...]] = (
        *("image", "normalize", "location_positions", "answer_vectors", "classifier_width"),
        *("dropout", "word_dropout", "feature_noise"),
    )
    graphable = True

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.embedding = WordVectors(shape, settings.word_dropout)
        self.question, units = self.question_encoder()
        grid = shape.grid if settings.location_positions else None
        self.locations = Locations(shape.channels, settings.normalize, grid)
        channels = self.locations.channels if settings.image else None
        self.relations = self.relation_encoder(channels) if channels else None
        self.top = TopDown(channels, units, settings, shape)
        self.backbone = None if shape.blocks is None else shape.blocks(units)

    def question_encoder(self) -> tuple[nn.Module, int]:
        """A module from word vectors and `Words` to q and the words' weights; and q's width."""
        raise NotImplementedError

    def relation_encoder(self, channels: int) -> nn.Module | None:
        return None

    def prepare(self, start: Start) -> None:
        def real_locations(batch: Batch) -> Tensor:
            with arithmetic(self.shape, batch):
                v = self._maps(batch, self.question(self.embedding(batch.words), batch.words)[0])
            return v.flatten(0, 1) if batch.mask is None else v[batch.mask]

        super().prepare(start)
        self.top.output.bias.copy_(start.answer_bias)
        if self.top.shared is not None:
            self.top.shared.vectors.copy_(start.answer_vectors)
        if self.settings.image and self.locations.shift is not None:
            self.locations.calibrate(map(real_locations, start.sample(1)))

    def inner_parameters(self) -> list[nn.Parameter]:
        layers = (self.embedding, self.question, self.top.hidden)
        return [parameter for layer in layers for parameter in layer.parameters()]

    def forward(self, batch: Batch) -> Output:
        q, word_weights = self.question(self.embedding(batch.words), batch.words)
        if batch.features is None:
            return Output(self.top(None, q, batch.new_answers), None, word_weights)
        v = self._prepared(batch, q)
        images = batch.images.one_each() if self.shape.modulated else batch.images
        related = None if self.relations is None else self.relations(v, batch.mask)
        noisy = self.training and self.settings.feature_noise
        noise = self.settings.feature_noise * self.locations.spread(v) if noisy else None
        attended, alpha = self.top.attention(v, batch.mask, related, q, images, noise)
        logits = self.top(attended, q, batch.new_answers)
        return Output(logits, alpha, word_weights, None if related is None else related.R)

    def _prepared(self, batch: Batch, q: Tensor) -> Tensor:
        assert batch.features is not None
        if self.backbone is not None or q.device.type != "cpu":
            return self.locations(self._maps(batch, q), self.shape.dtype)
        # A few images at a time, so that their float32 values never leave a CPU's cache.
        parts = batch.features.split(max(1, CACHED_VALUES // batch.features.codes[0].numel()))
        return torch.cat([self.locations(part.decode(), self.shape.dtype) for part in parts])

    def _maps(self, batch: Batch, q: Tensor) -> Tensor:
        assert batch.features is not None
        v = batch.features.decode()
        if self.backbone is None:
            return v
        side = round(v.shape[1] ** 0.5)
        condition = Condition(q, batch.images.owner) if self.shape.modulated else None
        return self.backbone(v.to(self.shape.dtype).unflatten(1, (side, side)), condition)
