"""The parts of a run that never train, and that turn text into a model's inputs."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.encoders import migrations
from pipeline.encoders.checkpoint import Config
from pipeline.encoders.spec import Extraction
from pipeline.errors import examples
from pipeline.models.classifier import scaled_answers
from pipeline.priors import Prior, prior_class
from pipeline.runs.folder import BACKBONE, PIECES, PRIOR, SENTENCES, TEXT, WORD_VECTORS, Saved
from pipeline.runs.pack import Packed
from pipeline.system.cache import Cache, key_of
from pipeline.system.console import Progress
from pipeline.system.recent import remembering
from pipeline.system.tensors import Tensors, quick_hash
from pipeline.text.pieces import Pieces
from pipeline.text.sentences import SentenceEncoder
from pipeline.text.vocabulary import Vocabulary
from pipeline.text.word_vectors import answer_words

TEXTS_TOGETHER = 512


class Sentences:
    """A sentence encoder, with a cache."""

    def __init__(self, weights: Tensors, note: str, device: torch.device) -> None:
        self._weights, self._note, self._device = weights, note, device
        self.of_choices = remembering(self)  # every member, and each step of a request, asks again

    @cached_property
    def _encoder(self) -> SentenceEncoder:
        return SentenceEncoder(json.loads(self._note), self._weights, self._device)

    def parts(self) -> tuple[Config, Tensors]:
        """Its settings and its tensors, as this release names them."""
        return migrations.sentence_encoder(json.loads(self._note), self._weights)

    def __call__(self, texts: Sequence[str], folders: Sequence[Path] = ()) -> Tensor:
        """(texts, units) float16."""
        cache = Cache(
            folders, f"sentences-{quick_hash(self._weights, self._note) if folders else ''}"
        )
        keys, blocks = [key_of(text) for text in texts], []
        with Progress("Reading questions", len(texts), "questions") as progress:
            for start in range(0, len(texts), TEXTS_TOGETHER):
                some = keys[start : start + TEXTS_TOGETHER]
                if lacking := cache.missing(some):
                    read = self._encoder([texts[start + at].replace("_", " ") for at in lacking])
                    cache.put([some[at] for at in lacking], read)
                blocks.append(cache.get(some).half())
                progress.advance(len(some))
        return torch.cat(blocks)


class Frozen:
    """Each part is read when it is first needed. None marks one that the run does not have."""

    def __init__(
        self, run: Saved, device: torch.device, shared: dict[str, Any] | None = None
    ) -> None:
        """Runs that are given one `shared` use one object for each network that they both have."""
        self.run, self.manifest, self._device = run, run.manifest, device
        self._shared = {} if shared is None else shared
        self.vocabulary = Vocabulary(**run.vocabulary())

    @cached_property
    def sentences(self) -> Sentences | None:
        if not self.manifest.sentence_units:
            return None
        weights, note = self.run.tensors(SENTENCES)
        made = Sentences(weights, note, self._device)
        return self._shared.setdefault(quick_hash(weights, note), made)

    @cached_property
    def pieces(self) -> Pieces | None:
        return Pieces(self.run.tensors(PIECES)[0]) if self.manifest.has_pieces else None

    @cached_property
    def prior(self) -> Prior | None:
        spec, run = self.manifest.identity, self.run
        if not (self.manifest.priors and isinstance(spec, Extraction)):
            return None
        state = run.tensors(PRIOR)[0]
        made = prior_class(spec)(
            spec, lambda: (run.tensors(BACKBONE)[0], run.tensors(TEXT)[0]), state, self._device
        )
        return self._shared.setdefault(quick_hash(state, repr(spec)), made)

    def unknown_words(self, question: str) -> list[str]:
        """Those that the model reads as nothing."""
        if self.manifest.sentence_units:
            return []
        new = self.vocabulary.new_words([question])
        found = self.pieces.vectors(new) if new and self.pieces else {}
        return [word for word in new if word not in found]

    def refusal(self, choices: Sequence[str]) -> str | None:
        """Why a pack cannot score these choices as its run does, if it cannot."""
        if not (choices and isinstance(self.run, Packed) and self.run.refuses_new_choices):
            return None
        numbers = self.vocabulary.answer_numbers(choices)
        if new := [f"'{c[:60]}'" for c, n in zip(choices, numbers, strict=True) if n < 0]:
            return (
                f"This pack scores only its training answers as choices, and not {examples(new, 3)}"
                ". For others, make it with `pipeline pack --new-choices`."
            )
        return None

    def answer_vectors(self, answers: Sequence[str]) -> Tensor | None:
        """For answers that were never trained, on the scale of the model's own."""
        if not self.manifest.model.answer_vectors:
            return None
        if self.sentences is not None:
            vectors = torch.stack(self.sentences.of_choices(answers)).float()
        elif self.pieces is not None:
            nothing, parts = torch.zeros(self.manifest.word_units), map(answer_words, answers)
            found = [[*self.pieces.vectors(part).values()] or [nothing] for part in parts]
            vectors = torch.stack([torch.stack(each).mean(0) for each in found])
        else:
            return None
        return scaled_answers(vectors, self._trained_answers)

    @cached_property
    def _trained_answers(self) -> Tensor:
        return self.run.tensors(WORD_VECTORS)[0]["answers"]
