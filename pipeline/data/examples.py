"""From questions and a source of features to batches. Training and answering share this."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.frozen import Frozen
from pipeline.data.images import FeatureSource, Images
from pipeline.models.catalogue import model_class
from pipeline.models.ensemble import Offered
from pipeline.models.grouping import Grouping, Words, unroll
from pipeline.models.interface import Batch
from pipeline.priors.interface import Lookup
from pipeline.questions.answers import answer_class
from pipeline.questions.table import distinct
from pipeline.store.coding import Coded
from pipeline.store.layout import DERIVED


class Questions:
    """Texts and pictures as numbers: what a prior needs to know."""

    def __init__(self, table: pa.Table, images: Images, source: FeatureSource) -> None:
        self.texts, self.text_of = distinct(table["question"])
        self.keys, self.image_of, self.source = images.keys, images.of_question, source

    def __len__(self) -> int:
        return len(self.text_of)


def cache_folders(source: FeatureSource, run: Path) -> list[Path]:
    """Beside the features, where every run shares it; else, as for object storage, in the run."""
    return [*([source.local / DERIVED] if source.local else []), run / DERIVED]


class Examples(Questions):
    """`table` needs a `question` column, and may have one of `choices`."""

    def __init__(
        self,
        table: pa.Table,
        images: Images,
        source: FeatureSource,
        frozen: Frozen,
        folders: Sequence[Path] = (),
        like: Sequence["Examples"] = (),
    ) -> None:
        """What the frozen networks say is cached in the first of `folders` that can be written.

        `like` are other runs' examples of the same table. A shared network is not asked again.
        """
        super().__init__(table, images, source)
        self.images, self.frozen, manifest = images, frozen, frozen.manifest
        self._choices = table["choices"] if "choices" in table.column_names else None
        self.has_choices = np.zeros(len(table), bool)
        if self._choices is not None:
            self.has_choices = pc.list_value_length(self._choices).to_numpy() > 0
        vocabulary = frozen.vocabulary
        new = vocabulary.new_words(self.texts) if manifest.has_pieces else []
        found = frozen.pieces.vectors(new) if new and frozen.pieces else {}
        self._unseen = torch.stack([torch.zeros(manifest.word_units), *found.values()])
        self._tokens, self._lengths = vocabulary.encode(self.texts, list(found))
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._sentences: Tensor | None = None
        self._look: Lookup | None = None
        if frozen.sentences:
            read = [e._sentences for e in like if e.frozen.sentences is frozen.sentences]
            self._sentences = read[0] if read else frozen.sentences(self.texts, folders)
        if frozen.prior:
            looks = [e._look for e in like if e.frozen.prior is frozen.prior]
            self._look = looks[0] if looks else frozen.prior.lookup(self, folders)
        self._reads = model_class(manifest.model.model).reads_features(manifest.model)

    def batch(self, rows: NDArray, new_answers: Sequence[str] = ()) -> Batch:
        """Neighbouring rows on one image share its features, and all the work on them."""
        texts, images = self.text_of[rows], self.image_of[rows]
        firsts = np.flatnonzero(np.diff(images, prepend=-1))
        grouping = Grouping.of(np.diff(firsts, append=len(rows)))
        features = mask = summary = priors = None
        if self._reads:
            features, mask = self.source.read_coded([self.keys[i] for i in images[firsts]])
            if extra := self.frozen.manifest.identity.extra:
                codes, ranges = features
                features = Coded(codes[:, :-extra], ranges)
                summary = grouping.spread(Coded(codes[:, -1:], ranges).decode()[:, 0])
        if self._look is not None:
            summary, priors = self._look(rows, new_answers)
        sentences = None if self._sentences is None else self._sentences[texts].float()
        vectors = self.frozen.answer_vectors(new_answers) if new_answers else None
        words = self._words(texts)
        return Batch(words, grouping, features, mask, sentences, summary, priors, vectors)

    def choices(self, rows: NDArray) -> list[list[str]]:
        return [[]] * len(rows) if self._choices is None else self._choices.take(rows).to_pylist()

    def offered(self, rows: NDArray) -> Offered:
        """Either all the rows have choices, or none has."""
        if not self.has_choices[rows[0]]:
            return Offered(self.batch(rows), None)
        listed, vocabulary = self.choices(rows), self.frozen.vocabulary
        texts = [text for choices in listed for text in choices]
        numbers, new = vocabulary.answer_numbers(texts), dict[str, tuple[int, str]]()
        for at in np.flatnonzero(numbers < 0):
            place = len(vocabulary.answers) + len(new)
            numbers[at] = new.setdefault(answer_class(texts[at]), (place, texts[at]))[0]
        slots = Grouping.of(np.array([*map(len, listed)])).pad(torch.from_numpy(numbers), -1)
        return Offered(self.batch(rows, [text for _, text in new.values()]), slots)

    def _words(self, texts: NDArray) -> Words:
        owner, position = unroll(self._lengths[texts])
        tokens = self._tokens[self._starts[texts][owner] + position]
        unseen = self._unseen[(-tokens).clip(0)] if tokens.min() < 0 else None
        return Words.of(tokens.clip(0), self._lengths[texts], unseen)
