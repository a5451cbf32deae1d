"""The prior of an encoder that puts pictures and texts in one space, as SigLIP and CLIP do."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.interface import Features, Network
from pipeline.encoders.spec import Extraction
from pipeline.encoders.tokens import by_length
from pipeline.priors.grounding import UNITS, Lexicon, basis_of, text_vectors
from pipeline.priors.interface import Found, Lookup, Pairs, Prior, chunks, spoken
from pipeline.system.cache import MATCHES, Cache, disk_bytes, key_of
from pipeline.system.console import Progress
from pipeline.system.memo import Memo
from pipeline.system.prefetch import on_each_core
from pipeline.system.tensors import quick_hash

PROMPT = "a photo of {}."
PLACES_SIDE, BEST_PLACES = 7, 4  # the likeness of so many places to an answer is averaged
PICTURES_TOGETHER, TEXTS_TOGETHER, SAMPLE = 8, 16, 1024
REMEMBERED_CHOICES = 20_000


class LikenessPrior(Prior):
    """How like each answer the whole picture is, and its best places are."""

    trust = (0.35, 0.35)
    picture_share, text_share = 0.06, 0.3

    @staticmethod
    def cached_bytes(spec: Extraction, answers: int, pictures: int, questions: int) -> int:
        return disk_bytes(pictures, 2 * spec.channels + answers + PLACES_SIDE**2 * UNITS)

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

    def fit(
        self,
        answers: Sequence[str],
        training: Pairs,
        folders: Sequence[Path],
        lexicon: Lexicon | None = None,
    ) -> int:
        state, tower = self.state, partial(self._texts, folders=folders)
        if lexicon is None:
            state["texts"] = tower(answers)
        else:
            vectors, common = text_vectors([*answers, *lexicon.words], lexicon, tower)
            state["texts"], words = (x.clone() for x in vectors.tensor_split([len(answers)]))
            state["basis"], state["usual_text"] = basis_of(common), common.mean(0)
            state["words"] = functional.pad(self._grounded(words), (0, 0, 1, 0)).half()
        sample = self._filled(training, folders).get(sorted(map(key_of, training.keys))[:SAMPLE])
        whole, local, best, places = self._parts(sample)
        state["centres"] = torch.stack([whole.mean(0), local.mean(0)])
        likeness = self._centred(whole, state["texts"], best)
        state["spreads"] = _spread(likeness - likeness.mean(0), (0, 2))
        if lexicon is not None:
            state["place_spreads"] = torch.ones(1 + PLACES_SIDE**2, 1)
            likeness = self._places(whole, places)[:128] @ self._grounded(common[:512]).T
            state["place_spreads"][:1] = _spread(likeness[:, :1], (0, 1, 2))
            state["place_spreads"][1:] = _spread(likeness[:, 1:], (0, 1, 2))
        return whole.shape[1]

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        cache, texts = self._filled(pairs, folders), self.state["texts"]
        keys = np.array([key_of(key) for key in pairs.keys])
        answers = self._grounded(texts) if "basis" in self.state else None

        def of_images(images: NDArray, added: Tensor | None = None) -> tuple[Tensor, ...]:
            rows = cache.get(keys[images].tolist())
            if added is None:
                return self._found(rows)
            return self._found(rows, added, self._rows(pairs, images.tolist(), added))

        remembered = Memo(len(keys), of_images)

        def choices(new: Sequence[str]) -> Tensor:
            """Of a table, every member and every later command asks for the same."""
            if not folders:
                return torch.stack([self._choice(text) for text in new])
            read, wanted = self._cache(folders, PROMPT), [key_of(text) for text in new]
            for some in chunks(read.missing(wanted), TEXTS_TOGETHER):
                read.put([wanted[at] for at in some], self._vectors([new[at] for at in some]))
            return read.get(wanted)

        def look(rows: NDArray, new: Sequence[str]) -> Found:
            starts = np.diff(pairs.image_of[rows], prepend=-1) != 0
            images, owner = pairs.image_of[rows][starts], torch.from_numpy(starts.cumsum() - 1)
            added = choices(new) if new else None
            whole, priors, *places = of_images(images, added) if new else remembered(images)
            found = Found(whole.index_select(0, owner), priors.index_select(0, owner), *places)
            if answers is None or added is None:
                return found._replace(answers=answers)
            return found._replace(answers=torch.cat([answers, self._grounded(added)]))

        return look

    def traceable(self) -> Network:
        """`lookup` in plain float32 and for trained answers, from one picture's stored rows."""
        head, texts, basis = self._adapter().image_head(), self.state["texts"], self._basis

        def run(rows: Tensor) -> tuple[Tensor, ...]:
            found = _likeness(head.run, Features.of_rows(rows, self.spec.grid), texts, basis)
            return self._found(found.half().float())  # as a cache rounds it

        return Network(head.module, run)

    def grounded_answers(self) -> Tensor:
        return self._grounded(self.state["texts"])

    @property
    def _basis(self) -> Tensor | None:
        return self.state.get("basis")

    def _parts(self, rows: Tensor) -> Sequence[Tensor]:
        """Those of `_likeness`."""
        answers, units = self.state["texts"].shape
        return rows.split([units, units, answers, rows.shape[1] - 2 * units - answers], 1)

    def _found(
        self, rows: Tensor, added: Tensor | None = None, more: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The summary, the priors and any places. `more` are the rows for the `added` texts."""
        (whole, _, best, places), texts = self._parts(rows), self.state["texts"]
        if added is not None and more is not None:
            best = torch.cat([best, more[:, 2 * texts.shape[1] :]], 1)
            texts = torch.cat([texts, added])
        priors = self._centred(whole, texts, best) / self.state["spreads"][:, None]
        priors = priors - priors[..., : len(self.state["texts"])].mean(2, keepdim=True)
        return whole, priors, *([] if self._basis is None else [self._places(whole, places)])

    def _grounded(self, texts: Tensor) -> Tensor:
        return (texts - self.state["usual_text"]) @ self.state["basis"]

    def _places(self, whole: Tensor, places: Tensor) -> Tensor:
        """(I, 1 + K, D), so that their likeness to texts has a mean near 0 and a spread of 1."""
        basis, (usual, usual_place) = self.state["basis"], self.state["centres"]
        places = places.unflatten(1, (PLACES_SIDE**2, -1)) - usual_place @ basis
        places = torch.cat([((whole - usual) @ basis)[:, None], places], 1)
        return places / self.state["place_spreads"]

    def _centred(self, whole: Tensor, texts: Tensor, best: Tensor) -> Tensor:
        """(I, 2, A). Some answers are like every picture, which says nothing about this one."""
        likeness = torch.stack([whole @ texts.T, best], 1)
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

        def read(some: list[int]) -> Tensor:
            return self._vectors([answers[at] for at in some])

        if lacking:
            _ = self._reader  # built here, and not by each thread
            with Progress("Reading answers", len(lacking), "answers") as progress:
                self._fill(cache, keys, chunks(lacking, TEXTS_TOGETHER), read, progress)
        return cache.get(keys)

    def _filled(self, pairs: Pairs, folders: Sequence[Path]) -> Cache:
        texts, basis = self.state["texts"], self._basis
        decisive = {"texts": texts} | ({} if basis is None else {"basis": basis})
        cache = self._cache(folders, quick_hash(decisive), kind=MATCHES)
        keys = [key_of(key) for key in pairs.keys]
        lacking = cache.missing(keys)
        if lacking:
            cache.make_room(self.cached_bytes(self.spec, len(texts), len(lacking), 0))
            _, match = self._head, partial(self._rows, pairs, texts=texts, basis=basis)
            with Progress("Matching answers", len(lacking), "images") as progress:
                self._fill(cache, keys, chunks(lacking, PICTURES_TOGETHER), match, progress)
        return cache

    def _fill(
        self,
        cache: Cache,
        keys: list[int],
        work: list[list[int]],
        compute: Callable[[list[int]], Tensor],
        progress: Progress,
    ) -> None:
        with closing(on_each_core(compute, work, len(work), self.device)) as results:
            for some, rows in zip(work, results, strict=True):
                cache.put([keys[at] for at in some], rows)
                progress.advance(len(some))

    def _rows(
        self, pairs: Pairs, images: Sequence[int], texts: Tensor, basis: Tensor | None = None
    ) -> Tensor:
        rows = pairs.source.read_coded([pairs.keys[at] for at in images])[0].decode()
        features = Features.of_rows(rows.to(self.device, torch.float32), self.spec.grid)
        basis = None if basis is None else basis.to(self.device)
        return _likeness(self._head, features, texts.to(self.device), basis).cpu()


def _spread(values: Tensor, over: tuple[int, ...]) -> Tensor:
    return values.square().mean(over).sqrt().clamp_min(2e-3)


def _likeness(
    head: Callable[[Features], Tensor], features: Features, texts: Tensor, basis: Tensor | None
) -> Tensor:
    """The picture's vector, its places' mean, the best places' likeness, and the places."""
    whole, local = (normalize(head(x).float()) for x in (features, _as_pictures(features)))
    local = local.unflatten(0, (len(whole), -1))
    best = (local @ texts.T).topk(BEST_PLACES, 1).values.mean(1)
    places = [] if basis is None else [(local @ basis).flatten(1)]
    return torch.cat([whole, local.mean(1), best, *places], 1)


def _as_pictures(features: Features) -> Features:
    """Each of 7×7 places of each picture, as if it were a whole picture, class token and all."""
    # As a product, since mps pools only by whole factors.
    down, across = (
        functional.adaptive_avg_pool1d(torch.eye(side), PLACES_SIDE).T.contiguous()
        for side in features.maps.shape[1:3]
    )
    shares = torch.kron(down, across).to(features.maps.device)
    places = (shares @ features.maps.flatten(1, 2)).flatten(0, 1)[:, None]  # (I·49, 1, C)
    return Features(places[:, None], places.expand(-1, features.prefix.shape[1], -1))
