"""A small model on a frozen sentence encoder, which trains in seconds.

The question alone proposes answers, and the picture only adjusts them: by its summary, by a few
glimpses that the question chooses, by the priors, or by its likeness to the question's words.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.classifier import AnswerVectors, classify
from pipeline.models.glimpses import Glimpses
from pipeline.models.grounding import Grounding
from pipeline.models.interface import NEVER, Batch, Model, Output, Shape, Start, TrainingDefaults
from pipeline.models.priors import Named, Trust
from pipeline.models.top_down import GatedTanh
from pipeline.settings import ModelSettings
from pipeline.store.coding import Coded

HIDDEN = 512
LARGEST_SIDE = 7  # of the grid; a larger one is pooled
GAIN = 0.3  # small inputs make Adam learn what pictures share before it learns to recognise each
ANSWER_GAIN = 0.3
SAMPLED_QUESTIONS = 4
CACHED_VALUES = 1 << 19


class Standard(nn.Module):
    """Centres and scales each unit, as measured before the first step."""

    shift: Tensor
    scale: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(units))
        self.register_buffer("scale", torch.ones(units))

    def measure(self, sample: Tensor) -> None:
        variance, mean = torch.var_mean(sample.float(), 0, correction=0)
        # The floors keep a unit that is constant in the sample from being blown up later.
        floor = 0.05 * variance.mean().sqrt() + 1e-3 * mean.square().mean().sqrt() + 1e-12
        self.scale.copy_(1 / (variance.sqrt() + floor))
        self.shift.copy_(-mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x.float(), self.scale).clamp_(-8, 8)


class Dropout(nn.Dropout):
    """On a CPU, torch's takes a tenth of a step. One random number serves eight units here."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p) or x.device.type != "cpu":
            return super().forward(x)
        dropped = min(255, round(256 * self.p))
        drawn = torch.empty(-(-x.numel() // 8), dtype=torch.long).random_(-(2**63), None)
        kept = drawn.view(torch.uint8)[: x.numel()].view(x.shape) >= dropped
        return x * kept.to(x.dtype).mul_(256 / (256 - dropped))


class LightModel(Model):
    untrained: Tensor
    rounded = True
    inputs = ("sentences", "features", "priors", "grounds", "named")
    defaults = TrainingDefaults(
        256, 3, rate_factor=1.3, patience=3, dropout=0.35, inner_rate=1, questions_per_thread=192
    )
    reads = (
        *("image", "dropout", "feature_noise", "classifier_width", "answer_vectors"),
        *("word_dropout", "glimpses"),
    )

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        width = settings.classifier_width
        self.grid = shape.grid and (_pooled(shape.grid[0]), _pooled(shape.grid[1]))
        self.sentence = Standard(shape.sentence_units)
        # A frozen encoder reads "left" and "right" nearly alike. These let training part them.
        self.words = nn.Embedding(shape.words, shape.sentence_units)
        nn.init.zeros_(self.words.weight)
        self.question = GatedTanh(shape.sentence_units, HIDDEN)
        self.dropout = Dropout(settings.dropout)
        self.hidden, self.output = nn.Linear(HIDDEN, width), nn.Linear(width, shape.answers)
        nn.init.zeros_(self.output.weight)
        self.shared = self.glimpses = None
        if settings.answer_vectors:
            self.shared = AnswerVectors(width, shape.answers, shape.sentence_units)
            nn.init.zeros_(self.shared.project.weight)
        if settings.image:
            units = shape.summary_units or shape.channels
            self.summary, self.whole = Standard(units), nn.Linear(units, HIDDEN)
        if settings.image and settings.glimpses:
            self.locations = Standard(shape.channels)
            self.glimpses = Glimpses(shape.channels, self.grid, shape.sentence_units, HIDDEN)
        self.trust = Trust(HIDDEN, shape) if shape.priors else None
        self.named, self.grounding = Named(HIDDEN) if shape.named else None, None
        # Glimpses learn to find things from the questions that grounding would answer first. With
        # both, they never learn it, nor therefore what is beside a thing.
        if shape.ground_units and self.glimpses is None:
            sizes = shape.ground_units, shape.sentence_units, HIDDEN, shape.answers
            self.grounding = Grounding(*sizes)
        self.untrained = torch.zeros(shape.answers, dtype=torch.bool)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}untrained", self.untrained)  # earlier releases had none
        super()._load_from_state_dict(state, prefix, *rest)

    @classmethod
    def reads_features(cls, settings: ModelSettings) -> bool:
        """Without glimpses, the summary that comes with a prior is all that it needs."""
        return settings.image and (settings.glimpses or not settings.prior)

    def prepare(self, start: Start) -> None:
        self.output.bias.copy_(start.answer_bias)
        self.untrained.copy_(start.answer_bias <= NEVER)
        if self.shared is not None:
            self.shared.vectors.copy_(ANSWER_GAIN * start.answer_vectors)
        samples: dict[Standard, list[Tensor]] = {}
        for batch in start.sample(SAMPLED_QUESTIONS):
            assert batch.sentences is not None
            samples.setdefault(self.sentence, []).append(batch.sentences)
            if self.settings.image:
                samples.setdefault(self.summary, []).append(self._summary(batch))
            if self.glimpses is not None:
                v = self._maps(batch, nn.Identity())
                v = v.flatten(0, 1) if batch.mask is None else v[batch.mask]
                samples.setdefault(self.locations, []).append(v[torch.randperm(len(v))[:256]])
        for standard, parts in samples.items():
            standard.measure(torch.cat(parts))

    def inner_parameters(self) -> list[nn.Parameter]:
        return [*self.question.parameters(), *self.hidden.parameters()]

    def forward(self, batch: Batch) -> Output:
        asked = self._question(batch)
        fused = q = self.question(asked)
        noise, attention = self.settings.feature_noise * self.training, None
        if self.settings.image:
            whole = self.summary(self._summary(batch))
            seen = self.whole(GAIN * (whole + noise * torch.randn_like(whole) if noise else whole))
            fused = q * (1 + seen.tanh())
        if self.glimpses is not None:
            v = self._maps(batch, lambda part: self.locations(part).mul_(GAIN))
            glimpsed, attention = self.glimpses(v, asked, batch, noise)
            fused, attention = fused + glimpsed, self._unpooled(attention)
        hidden = self.dropout(self.hidden(self.dropout(fused)).relu())
        untrained = None if self.training else self.untrained
        logits = classify(hidden, self.output, self.shared, batch.new_answers, untrained)
        if self.trust is not None and batch.priors is not None:
            priors = batch.priors
            if self.training and self.glimpses is not None:  # as for grounding, in `__init__`
                priors = priors * (torch.rand_like(priors[:, :1, :1]) >= self.settings.dropout)
            logits = self.trust.add(logits, q, priors)
        if self.grounding is not None and batch.grounds is not None:
            logits = logits + self.grounding(batch.grounds, batch, asked, q)
        if self.named is not None and batch.named is not None:
            logits = self.named.add(logits, q, batch.named)
        return Output(logits, attention)

    def _question(self, batch: Batch) -> Tensor:
        assert batch.sentences is not None
        w = functional.dropout1d(
            self.words(batch.words.tokens), self.settings.word_dropout, self.training
        )
        return self.sentence(batch.sentences) + batch.words.questions.sum(w)

    def _summary(self, batch: Batch) -> Tensor:
        if batch.summary is not None:
            return batch.summary
        assert batch.features is not None
        v, real = batch.features.decode(), batch.mask
        mean = v.mean(1) if real is None else (v * real[..., None]).sum(1) / real.sum(1, True)
        return batch.images.spread(mean)

    def _maps(self, batch: Batch, prepare: Callable[[Tensor], Tensor]) -> Tensor:
        """A few images at a time, so that their float32 values stay in a CPU's cache."""
        assert batch.features is not None
        codes, parts = batch.features.codes, []
        cached = max(1, CACHED_VALUES // codes[0].numel())
        for part in batch.features.split(cached if codes.device.type == "cpu" else len(codes)):
            v = self.condense(part)
            parts.append(prepare(part.decode() if v is None else v).to(self.shape.dtype))
        return torch.cat(parts)

    def condense(self, features: Coded) -> Tensor | None:
        if not (self.shape.grid and self.grid) or features.codes.shape[1] == math.prod(self.grid):
            return None
        return _pool(features.decode(), self.shape.grid, self.grid)

    def _unpooled(self, attention: Tensor) -> Tensor:
        if self.training or not self.grid or self.grid == self.shape.grid:
            return attention
        maps = functional.interpolate(attention.unflatten(1, (1, *self.grid)), self.shape.grid)
        return functional.normalize(maps.flatten(1), 1)


def _pool(v: Tensor, grid: tuple[int, int], smaller: tuple[int, int]) -> Tensor:
    """(I, K, C) to (I, fewer, C). mps pools only by whole factors, and leaves others to the CPU."""
    uneven = v.device.type == "mps" and (grid[0] % smaller[0] or grid[1] % smaller[1])
    maps = (v.cpu() if uneven else v).unflatten(1, grid).permute(0, 3, 1, 2)
    return functional.adaptive_avg_pool2d(maps, smaller).flatten(2).mT.to(v.device)


def _pooled(side: int) -> int:
    return math.ceil(side / math.ceil(side / LARGEST_SIDE))
