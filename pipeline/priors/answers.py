"""The prior of an encoder that answers questions itself, as BLIP does."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.encoders.libraries.transformers.adapter import Transformers
from pipeline.encoders.spec import Extraction
from pipeline.priors.blip import Blip
from pipeline.priors.grounding import Lexicon
from pipeline.priors.interface import Found, Lookup, Pairs, Prior, chunks, spoken
from pipeline.system.cache import Cache, disk_bytes, key_of
from pipeline.system.console import Progress
from pipeline.system.prefetch import on_each_core
from pipeline.system.recent import remembering
from pipeline.system.tensors import Tensors

QUESTIONS_TOGETHER = 64
LEAST_LOG_CHANCE, MEANING_SPREAD = -20.0, 0.08
# Pictures of VQA's train and val, and of Visual Genome, under the names that they come with.
SEEN = r"(?i)COCO_(train|val)2014_|(^|/)(train|val)201[47]/|VG_100K|visual_?genome|(^|/)gqa/"


class AnswerPrior(Prior):
    """BLIP's: whether its own answer starts as each of ours does, and whether it means the like."""

    trust = (0.5, 0.3)
    picture_share, question_share = 0.15, 0.04

    @staticmethod
    def cached_bytes(spec: Extraction, answers: int, pictures: int, questions: int) -> int:
        return disk_bytes(questions, 3 * spec.channels + 1)

    @staticmethod
    def warnings(paths: Iterable[str], official: bool) -> list[str]:
        if not official and not any(re.search(SEEN, path) for path in paths):
            return []
        return [
            "BLIP was trained on the pictures and questions of VQA v2's train and val and of "
            "Visual Genome, and these look like theirs. A score on them proves nothing."
        ]

    @cached_property
    def _network(self) -> Blip:
        adapter = self._adapter()
        assert isinstance(adapter, Transformers)
        return Blip(adapter, self.device, self._precision)

    def fit(
        self,
        answers: Sequence[str],
        training: Pairs,
        folders: Sequence[Path],
        lexicon: Lexicon | None = None,
    ) -> int:
        self.state |= self._described(answers)
        return 2 * self._network.units

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        cache, (trained, units) = self._cache(folders), self.state["rows"].shape
        asked = zip(pairs.image_of.tolist(), pairs.text_of.tolist(), strict=True)
        keys = np.array([key_of(pairs.keys[image], pairs.texts[text]) for image, text in asked])
        self._fill(cache, pairs, keys)

        def look(rows: NDArray, new: Sequence[str]) -> Found:
            found, answers = cache.get(keys[rows].tolist()), self.state
            if new:
                each = self._choices(new)
                answers = {k: torch.cat([answers[k], *(one[k] for one in each)]) for k in each[0]}
            _, answer, meaning, normalizer = found.split(units, 1)
            chances = torch.addmm(answers["biases"], answer, answers["rows"].T) - normalizer
            likeness = meaning @ answers["meanings"].T / MEANING_SPREAD
            priors = torch.stack([chances.clamp_min_(LEAST_LOG_CHANCE), likeness], 1)
            return Found(found[:, : 2 * units], priors - priors[..., :trained].mean(2, True))

        return look

    @cached_property
    def _choices(self) -> Callable[[Sequence[str]], list[Tensors]]:
        def describe(texts: list[str]) -> list[Tensors]:
            parts = self._described(texts)
            return [{k: v[at, None] for k, v in parts.items()} for at in range(len(texts))]

        return remembering(describe)

    def _described(self, answers: Sequence[str]) -> Tensors:
        texts = [spoken(answer) for answer in answers]
        rows, biases = self._network.first_tokens(texts)
        parts = {"rows": rows, "biases": biases, "meanings": self._network.meanings(texts)}
        return {name: part.float().cpu() for name, part in parts.items()}

    def _fill(self, cache: Cache, pairs: Pairs, keys: NDArray) -> None:
        firsts = np.unique(keys, return_index=True)[1]
        by_image: dict[int, list[int]] = {}
        for row in firsts[cache.missing(keys[firsts].tolist())].tolist():
            by_image.setdefault(int(pairs.image_of[row]), []).append(row)
        if not by_image:
            return
        count = sum(map(len, by_image.values()))
        cache.make_room(self.cached_bytes(self.spec, 0, len(by_image), count))
        network = self._network  # built here, and not by each thread
        work = [
            some for at in sorted(by_image) for some in chunks(by_image[at], QUESTIONS_TOGETHER)
        ]

        def ask(rows: list[int]) -> int:
            features = pairs.source.read_coded([pairs.keys[pairs.image_of[rows[0]]]])[0].decode()[0]
            read = network.read(features, [spoken(pairs.texts[pairs.text_of[r]]) for r in rows])
            parts = [read.question, read.answer, read.meaning, read.normalizer[:, None]]
            cache.put(keys[rows].tolist(), torch.cat(parts, 1))
            return len(rows)

        with (
            Progress("Asking BLIP", count, "questions") as progress,
            closing(on_each_core(ask, work, len(work), self.device)) as counts,
        ):
            for done in counts:
                progress.advance(done)
