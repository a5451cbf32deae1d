"""The prior of an encoder that puts pictures and texts in one space, as SigLIP and CLIP do."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.interface import Features, Network
from pipeline.encoders.tokens import by_length
from pipeline.priors.interface import Lookup, Pairs, Prior, chunks, spoken
from pipeline.system.cache import Cache, key_of
from pipeline.system.console import Progress
from pipeline.system.tensors import quick_hash

PROMPT = "a photo of {}."
PLACES_SIDE, BEST_PLACES = 7, 4  # the likeness of so many places to an answer is averaged
PICTURES_TOGETHER, TEXTS_TOGETHER, SAMPLE = 8, 32, 1024
REMEMBERED_CHOICES = 20_000


class LikenessPrior(Prior):
    """How like each answer the whole picture is, and its best places are."""

    trust = (0.35, 0.35)

    @cached_property
    def _head(self) -> Accelerated:
        nothing = torch.zeros(1, self.spec.locations, self.spec.channels)
        example = (Features.of_rows(nothing, self.spec.grid),)
        return Accelerated(*self._adapter().image_head(), example, self.device, self._precision)

    @cached_property
    def _reader(self) -> tuple[Accelerated, Callable[[str], list[int]]]:
        network, ids_of = self._adapter().text_tower()
        example = (torch.tensor([ids_of(PROMPT)]),)
        return Accelerated(*network, example, self.device, self._precision), ids_of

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
            return found[owner, :units], self._priors(found, texts, places)[owner]

        return look

    def traceable(self) -> Network:
        """`lookup` in plain float32 and for trained answers, from one picture's stored rows."""
        head, texts = self._adapter().image_head(), self.state["texts"]

        def run(rows: Tensor) -> tuple[Tensor, Tensor]:
            found = _likeness(head.run, Features.of_rows(rows, self.spec.grid), texts)
            found, units = found.half().float(), texts.shape[1]  # as a cache rounds it
            return found[:, :units], self._priors(found, texts, found[:, 2 * units :])

        return Network(head.module, run)

    def _priors(self, rows: Tensor, texts: Tensor, places: Tensor) -> Tensor:
        priors = self._centred(rows, texts, places) / self.state["spreads"][:, None]
        return priors - priors[..., : len(self.state["texts"])].mean(2, keepdim=True)

    def _centred(self, rows: Tensor, texts: Tensor, places: Tensor) -> Tensor:
        """(I, 2, A). Some answers are like every picture, which says nothing about this one."""
        likeness = torch.stack([rows[:, : texts.shape[1]] @ texts.T, places], 1)
        return likeness - self.state["centres"] @ texts.T

    @cached_property
    def _choice(self) -> Callable[[str], Tensor]:
        return lru_cache(REMEMBERED_CHOICES)(lambda text: self._vectors([text])[0])

    def _vectors(self, answers: Sequence[str]) -> Tensor:
        network, ids_of = self._reader
        rows = [ids_of(PROMPT.format(spoken(answer))) for answer in answers]
        return normalize(by_length(rows, network, self.device)).cpu()

    def _texts(self, answers: Sequence[str], folders: Sequence[Path]) -> Tensor:
        cache, keys = self._cache(folders, PROMPT), [key_of(answer) for answer in answers]
        lacking = cache.missing(keys)
        with Progress("Reading answers", len(lacking), "answers") as progress:
            for some in chunks(lacking, TEXTS_TOGETHER):
                cache.put([keys[at] for at in some], self._vectors([answers[at] for at in some]))
                progress.advance(len(some))
        return cache.get(keys)

    def _filled(self, pairs: Pairs, folders: Sequence[Path]) -> Cache:
        texts = self.state["texts"]
        cache = self._cache(folders, quick_hash({"texts": texts}))
        keys = [key_of(key) for key in pairs.keys]
        lacking = cache.missing(keys)
        with Progress("Matching answers", len(lacking), "images") as progress:
            for some in chunks(lacking, PICTURES_TOGETHER):
                cache.put([keys[at] for at in some], self._rows(pairs, some, texts))
                progress.advance(len(some))
        return cache

    def _rows(self, pairs: Pairs, images: Sequence[int], texts: Tensor) -> Tensor:
        rows = pairs.source.read_coded([pairs.keys[at] for at in images])[0].decode()
        features = Features.of_rows(rows.to(self.device, torch.float32), self.spec.grid)
        return _likeness(self._head, features, texts.to(self.device)).cpu()


def _likeness(head: Callable[[Features], Tensor], features: Features, texts: Tensor) -> Tensor:
    """The picture's vector, the mean of its places' vectors, and the best places' likeness."""
    whole, local = (normalize(head(x).float()) for x in (features, _places(features)))
    local = local.unflatten(0, (len(whole), -1))
    places = (local @ texts.T).topk(BEST_PLACES, 1).values.mean(1)
    return torch.cat([whole, local.mean(1), places], 1)


def _places(features: Features) -> Features:
    """Each of 7×7 places of each picture, as if it were a whole picture, class token and all."""
    # As a product, since mps pools only by whole factors.
    down, across = (
        functional.adaptive_avg_pool1d(torch.eye(side), PLACES_SIDE).T.contiguous()
        for side in features.maps.shape[1:3]
    )
    shares = torch.kron(down, across).to(features.maps.device)
    places = (shares @ features.maps.flatten(1, 2)).flatten(0, 1)[:, None]  # (I·49, 1, C)
    return Features(places[:, None], places.expand(-1, features.prefix.shape[1], -1))
