"""A whole model: what follows the cache's cut, from stored features to answer scores."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.encoders.resnet.attention import Condition
from pipeline.encoders.resnet.network import Backbone
from pipeline.models.grouping import Grouping, Words
from pipeline.models.locations import Locations
from pipeline.models.relation import LanguageRelations, VisualRelations
from pipeline.models.top_down import AnswerVectors, TopDown
from pipeline.models.updown import RecurrentQuestion
from pipeline.settings import ModelSettings
from pipeline.store.coding import Coded
from pipeline.system.prefetch import map_tensors

CACHED_VALUES = 1 << 20


class Batch(NamedTuple):
    words: Words
    images: Grouping  # the questions on each image
    features: Coded | None  # None for a model without the image
    mask: Tensor | None  # (I, K) real locations; None when all are

    def to(self, device: torch.device) -> "Batch":
        return map_tensors(lambda tensor: tensor.to(device), self)


class Output(NamedTuple):
    logits: Tensor  # (B, answers)
    attention: Tensor | None  # (B, K)
    word_weights: Tensor | None  # (B, branches, N)
    relations: Tensor | None  # (I, K, K); (B, K, K) when modulated


class Shape(NamedTuple):
    """The sizes that the data decides."""

    words: int
    word_units: int
    answers: int
    channels: int
    grid: tuple[int, int] | None


class Network(nn.Module):
    def __init__(self, settings: ModelSettings, shape: Shape, dtype: torch.dtype) -> None:
        """`dtype` is that of the arithmetic; weights stay float32."""
        super().__init__()
        s, self.dtype, self.uses_image = settings, dtype, settings.image
        self.grid = shape.grid
        self.embedding = nn.Embedding(shape.words, shape.word_units)
        self.question: LanguageRelations | RecurrentQuestion
        if s.model == "relation":
            switches = (s.word_positions, s.masked_attention, s.fusion_gate, s.attentive_pooling)
            self.question = LanguageRelations(shape.word_units, s.scales, *switches)
        else:
            self.question = RecurrentQuestion(shape.word_units)
        grid = shape.grid if s.location_positions else None
        self.locations = Locations(shape.channels, s.normalize, grid)
        channels = self.locations.channels if s.image else None
        self.relations = None
        if channels and s.model == "relation" and s.visual_relations:
            self.relations = VisualRelations(channels, s.top_k)
        self.top = TopDown(
            channels, self.question.units, s.classifier_width, shape.answers, s.dropout or 0
        )
        if s.image and s.normalize == "standard":
            self.top.expect_centred_features()
        if s.answer_vectors:
            self.top.shared = AnswerVectors(s.classifier_width, shape.answers, shape.word_units)
        self.noise, self.word_dropout = s.feature_noise or 0, s.word_dropout or 0
        self.backbone: Backbone | None = None
        self.modulated = False

    def attach(self, backbone: Backbone, modulated: bool) -> None:
        """Put the blocks after the cut, with their self-attention, under the model."""
        backbone.cast_frozen(self.dtype)
        self.backbone, self.modulated = backbone, modulated

    def inner_parameters(self) -> list[nn.Parameter]:
        """Those that `inner_rate` slows down."""
        layers = (self.embedding, self.question, self.top.hidden)
        return [parameter for layer in layers for parameter in layer.parameters()]

    def forward(self, batch: Batch) -> Output:
        with self._arithmetic():
            w = self.embedding(batch.words.tokens)
            if self.training and self.word_dropout:  # to the zero vector of an unknown word
                w = w * (torch.rand(len(w), 1, device=w.device) >= self.word_dropout)
            q, word_weights = self.question(w, batch.words)
            if batch.features is None:
                return Output(self.top(None, q), None, word_weights, None)
            v = self._prepared(batch, q)
            images = batch.images.one_each() if self.modulated else batch.images
            related = None if self.relations is None else self.relations(v, batch.mask)
            noise = self.noise * self.locations.spread(v) if self.training and self.noise else None
            attended, alpha = self.top.attention(v, batch.mask, related, q, images, noise)
            relations = None if related is None else related.R
            return Output(self.top(attended, q), alpha, word_weights, relations)

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Before the first step: measure the features, if they are to be standardised."""

        def real_locations(batch: Batch) -> Tensor:
            with self._arithmetic():
                q, _ = self.question(self.embedding(batch.words.tokens), batch.words)
                v = self._maps(batch, q)
            return v.flatten(0, 1) if batch.mask is None else v[batch.mask]

        if self.uses_image and self.locations.shift is not None:
            self.locations.calibrate(map(real_locations, batches))

    def _arithmetic(self) -> torch.autocast:
        device = self.embedding.weight.device.type
        return torch.autocast(device, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _prepared(self, batch: Batch, q: Tensor) -> Tensor:
        assert batch.features is not None
        if self.backbone is not None or q.is_cuda:
            return self.locations(self._maps(batch, q), self.dtype)
        # A few images at a time, so that their float32 values never leave a CPU's cache.
        parts = batch.features.split(max(1, CACHED_VALUES // batch.features.codes[0].numel()))
        return torch.cat([self.locations(part.decode(), self.dtype) for part in parts])

    def _maps(self, batch: Batch, q: Tensor) -> Tensor:
        assert batch.features is not None
        v = batch.features.decode()
        if self.backbone is None:
            return v
        side = round(v.shape[1] ** 0.5)
        condition = Condition(q, batch.images.owner) if self.modulated else None
        return self.backbone(v.to(self.dtype).unflatten(1, (side, side)), condition)
