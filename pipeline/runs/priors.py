"""What a store's own encoder says about each answer. It never trains, so it is cached."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.encoders.pretrained.blip import Blip
from pipeline.encoders.pretrained.contrastive import Contrastive
from pipeline.encoders.pretrained.families import BLIP
from pipeline.encoders.spec import Extraction, describe
from pipeline.runs.cache import Cache, key_of
from pipeline.runs.manifest import checksum
from pipeline.runs.sources import Source
from pipeline.system.console import Progress
from pipeline.system.prefetch import on_each_core
from pipeline.system.tensors import Tensors, quick_hash

PROMPT = "a photo of {}."
BEST_PLACES = 4  # of 49, whose likeness to an answer is averaged
PICTURES_TOGETHER, TEXTS_TOGETHER, QUESTIONS_TOGETHER, SAMPLE = 8, 32, 64, 1024
LEAST_LOG_CHANCE, MEANING_SPREAD = -20.0, 0.08
REMEMBERED_CHOICES = 20_000

# From questions' rows and any new answers to the summary (B, S) and the priors (B, P, A + X).
Lookup = Callable[[NDArray, Sequence[str]], tuple[Tensor, Tensor]]


class Pairs(Protocol):
    """Each question's text and picture."""

    texts: list[str]
    text_of: NDArray
    keys: list[str]
    image_of: NDArray
    source: Source


class Prior:
    """`state` is what a run keeps: all that depends on its answers or its training pictures."""

    trust: tuple[float, ...]

    def __init__(
        self, spec: Extraction, weights: Callable[[], Tensors], state: Tensors, device: torch.device
    ) -> None:
        self.spec, self._weights, self.state, self.device = spec, weights, state, device

    def fit(self, answers: Sequence[str], training: Pairs, folders: Sequence[Path]) -> int:
        """Fill `state`. Return the summary's width."""
        raise NotImplementedError

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        """Compute whatever the caches in `folders` lack."""
        raise NotImplementedError

    def _cache(self, folders: Sequence[Path], *depends_on: str) -> Cache:
        same = describe(self.spec) | {"range": None}  # a store may gain its range later
        return Cache(folders, f"prior-{checksum([same, *depends_on])}")


def _spoken(text: str) -> str:
    return text.replace("_", " ")


class LikenessPrior(Prior):
    """SigLIP's and CLIP's: how like each answer the whole picture is, and its best places are."""

    trust = (0.35, 0.35)

    @cached_property
    def _network(self) -> Contrastive:
        return Contrastive(self.spec.config, self._weights(), self.device)

    def fit(self, answers: Sequence[str], training: Pairs, folders: Sequence[Path]) -> int:
        self.state["texts"] = self._texts(answers, folders)
        rows = self._filled(training, folders).get(sorted(map(key_of, training.keys))[:SAMPLE])
        units = self.state["texts"].shape[1]
        self.state["centres"] = rows[:, : 2 * units].mean(0).view(2, units)
        likeness = self._centred(rows, self.state["texts"], rows[:, 2 * units :])
        likeness = likeness - likeness.mean(0)
        self.state["spreads"] = likeness.square().mean((0, 2)).sqrt().clamp_min(2e-3)
        return units

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        cache, units = self._filled(pairs, folders), self.state["texts"].shape[1]
        keys = np.array([key_of(key) for key in pairs.keys])

        def look(rows: NDArray, new: Sequence[str]) -> tuple[Tensor, Tensor]:
            images, owner = np.unique(pairs.image_of[rows], return_inverse=True)
            found, texts = cache.get(keys[images].tolist()), self.state["texts"]
            places = found[:, 2 * units :]
            if new:
                added = torch.stack([self._choice(text) for text in new])
                more = self._rows(pairs, images.tolist(), added)[:, 2 * units :]
                places, texts = torch.cat([places, more], 1), torch.cat([texts, added])
            priors = self._centred(found, texts, places) / self.state["spreads"][:, None]
            priors -= priors[..., : len(self.state["texts"])].mean(2, keepdim=True)
            return found[owner, :units], priors[owner]

        return look

    def _centred(self, rows: Tensor, texts: Tensor, places: Tensor) -> Tensor:
        """(I, 2, A). Some answers are like every picture, which says nothing about this one."""
        likeness = torch.stack([rows[:, : texts.shape[1]] @ texts.T, places], 1)
        return likeness - self.state["centres"] @ texts.T

    @cached_property
    def _choice(self) -> Callable[[str], Tensor]:
        return lru_cache(REMEMBERED_CHOICES)(lambda text: self._vectors([text])[0])

    def _vectors(self, answers: Sequence[str]) -> Tensor:
        return normalize(self._network.texts([PROMPT.format(_spoken(a)) for a in answers])).cpu()

    def _texts(self, answers: Sequence[str], folders: Sequence[Path]) -> Tensor:
        cache, keys = self._cache(folders, PROMPT), [key_of(answer) for answer in answers]
        lacking = cache.missing(keys)
        with Progress("Reading answers", len(lacking), "answers") as progress:
            for some in _chunks(lacking, TEXTS_TOGETHER):
                cache.put([keys[at] for at in some], self._vectors([answers[at] for at in some]))
                progress.advance(len(some))
        return cache.get(keys)

    def _filled(self, pairs: Pairs, folders: Sequence[Path]) -> Cache:
        texts = self.state["texts"]
        cache = self._cache(folders, quick_hash({"texts": texts}))
        keys = [key_of(key) for key in pairs.keys]
        lacking = cache.missing(keys)
        with Progress("Matching answers", len(lacking), "images") as progress:
            for some in _chunks(lacking, PICTURES_TOGETHER):
                cache.put([keys[at] for at in some], self._rows(pairs, some, texts))
                progress.advance(len(some))
        return cache

    def _rows(self, pairs: Pairs, images: Sequence[int], texts: Tensor) -> Tensor:
        """The picture's vector, the mean of its places' vectors, and the best places' likeness."""
        features = pairs.source.read_coded([pairs.keys[at] for at in images])[0].decode()
        local = normalize(self._network.local(features), dim=-1)
        places = (local @ texts.to(self.device).T).topk(BEST_PLACES, 1).values.mean(1)
        return torch.cat(
            [normalize(self._network.pooled(features)), local.mean(1), places], 1
        ).cpu()


class AnswerPrior(Prior):
    """BLIP's: whether its own answer starts as each of ours does, and whether it means the like."""

    trust = (0.5, 0.3)

    @cached_property
    def _network(self) -> Blip:
        return Blip(self.spec.config, self._weights(), self.device)

    def fit(self, answers: Sequence[str], training: Pairs, folders: Sequence[Path]) -> int:
        self.state |= self._described(answers)
        return 2 * self._network.units

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        cache, (trained, units) = self._cache(folders), self.state["rows"].shape
        asked = zip(pairs.image_of.tolist(), pairs.text_of.tolist(), strict=True)
        keys = np.array([key_of(pairs.keys[image], pairs.texts[text]) for image, text in asked])
        self._fill(cache, pairs, keys)

        def look(rows: NDArray, new: Sequence[str]) -> tuple[Tensor, Tensor]:
            found, answers = cache.get(keys[rows].tolist()), self.state
            if new:
                answers = {k: torch.cat([answers[k], v]) for k, v in self._described(new).items()}
            _, answer, meaning, normalizer = found.split(units, 1)
            chances = torch.addmm(answers["biases"], answer, answers["rows"].T) - normalizer
            likeness = meaning @ answers["meanings"].T / MEANING_SPREAD
            priors = torch.stack([chances.clamp_min_(LEAST_LOG_CHANCE), likeness], 1)
            return found[:, : 2 * units], priors - priors[..., :trained].mean(2, keepdim=True)

        return look

    def _described(self, answers: Sequence[str]) -> Tensors:
        spoken = [_spoken(answer) for answer in answers]
        rows, biases = self._network.first_tokens(spoken)
        parts = {"rows": rows, "biases": biases, "meanings": self._network.meanings(spoken)}
        return {name: part.float().cpu() for name, part in parts.items()}

    def _fill(self, cache: Cache, pairs: Pairs, keys: NDArray) -> None:
        firsts = np.unique(keys, return_index=True)[1]
        by_image: dict[int, list[int]] = {}
        lacking = firsts[cache.missing(keys[firsts].tolist())].tolist()
        # By their text, because the order in which questions are packed changes the rounding.
        for row in sorted(lacking, key=lambda row: pairs.texts[pairs.text_of[row]]):
            by_image.setdefault(int(pairs.image_of[row]), []).append(row)
        if not by_image:
            return
        network = self._network  # built here, and not by each thread
        work = [
            some for at in sorted(by_image) for some in _chunks(by_image[at], QUESTIONS_TOGETHER)
        ]

        def ask(rows: list[int]) -> int:
            features = pairs.source.read_coded([pairs.keys[pairs.image_of[rows[0]]]])[0].decode()[0]
            read = network.read(features, [_spoken(pairs.texts[pairs.text_of[r]]) for r in rows])
            parts = [read.question, read.answer, read.meaning, read.normalizer[:, None]]
            cache.put(keys[rows].tolist(), torch.cat(parts, 1))
            return len(rows)

        with (
            Progress("Asking BLIP", sum(map(len, work)), "questions") as progress,
            closing(on_each_core(ask, work, len(work), self.device)) as counts,
        ):
            for count in counts:
                progress.advance(count)


def _chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def prior_class(spec: Extraction) -> type[Prior]:
    return AnswerPrior if spec.family == BLIP else LikenessPrior
