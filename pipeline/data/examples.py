"""From questions and a source of features to batches. Training and answering share this."""

from collections.abc import Callable, Sequence
from copy import copy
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
from pipeline.models.interface import Batch, Grounds
from pipeline.priors.interface import Lookup
from pipeline.questions.answers import answer_class
from pipeline.questions.named import named_in, spellings_of
from pipeline.questions.table import distinct
from pipeline.questions.tokens import tokenize
from pipeline.store.coding import Coded
from pipeline.store.layout import DERIVED
from pipeline.system.memo import Memo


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
        like: Sequence[Examples] = (),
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
            # A copy: in a cycle, its remembered rows would outlive a member's training.
            self._look = looks[0] if looks else frozen.prior.lookup(copy(self), folders)
        #: For each question, what its ensemble multiplies this model's weight by.
        self.factors: NDArray | None = None
        self._reads = model_class(manifest.model.model).reads_features(manifest.model)
        self._condensed: Memo | None = None
        self._names: dict[int, list[tuple[int, int]]] = like[0]._names if like else {}

    def remember(self, condense: Callable[[Coded], Tensor | None]) -> None:
        """From now on batches have what `condense` makes of the features, if it makes anything."""
        extra, keys, source = self.frozen.manifest.identity.extra, self.keys, self.source

        def make(images: NDArray) -> list[Tensor]:
            codes, ranges = source.read_coded([keys[at] for at in images])[0]
            maps, rest = codes.tensor_split([codes.shape[1] - extra], 1)
            if (fewer := condense(Coded(maps, ranges))) is None:
                return []
            return [torch.cat([fewer, Coded(rest, ranges).decode()], 1).half()]

        if self._reads and make(np.arange(1)):
            self._condensed = Memo(len(keys), make)

    def batch(self, rows: NDArray, new_answers: Sequence[str] = ()) -> Batch:
        """Neighbouring rows on one image share its features, and all the work on them."""
        texts, images = self.text_of[rows], self.image_of[rows]
        firsts = np.flatnonzero(np.diff(images, prepend=-1))
        grouping = Grouping.of(np.diff(firsts, append=len(rows)))
        features = mask = summary = priors = None
        if self._reads:
            if self._condensed is not None:
                features = Coded(self._condensed(images[firsts])[0], None)
            else:
                features, mask = self.source.read_coded([self.keys[i] for i in images[firsts]])
            if extra := self.frozen.manifest.identity.extra:
                codes, ranges = features
                features = Coded(codes[:, :-extra], ranges)
                summary = grouping.spread(Coded(codes[:, -1:], ranges).decode()[:, 0])
        words, grounds = self._words(texts), None
        if self._look is not None and self.frozen.prior:
            summary, priors, places, answers = self._look(rows, new_answers)
            if places is not None and answers is not None:
                known = self.frozen.prior.state["words"].index_select(0, words.tokens)
                by_image = Grouping.of(np.add.reduceat(self._lengths[texts], firsts))
                grounds = Grounds(places, known.float(), by_image, answers)
        sentences = None if self._sentences is None else self._sentences[texts].float()
        vectors = self.frozen.answer_vectors(new_answers) if new_answers else None
        named = self._named(texts, new_answers) if self.frozen.manifest.reads_named else None
        given = (sentences, summary, priors, vectors, grounds, named)
        return Batch(words, grouping, features, mask, *given)

    def choices(self, rows: NDArray) -> list[list[str]]:
        return [[]] * len(rows) if self._choices is None else self._choices.take(rows).to_pylist()

    def offered(self, rows: NDArray) -> Offered:
        """Either all the rows have choices, or none has."""
        factors = self.factors
        scale = None if factors is None else torch.from_numpy(factors[rows, None])
        if not self.has_choices[rows[0]]:
            return Offered(self.batch(rows), None, scale)
        listed, vocabulary = self.choices(rows), self.frozen.vocabulary
        texts = [text for choices in listed for text in choices]
        numbers, new = vocabulary.answer_numbers(texts), dict[str, tuple[int, str]]()
        for at in np.flatnonzero(numbers < 0):
            place = len(vocabulary.answers) + len(new)
            numbers[at] = new.setdefault(answer_class(texts[at]), (place, texts[at]))[0]
        slots = Grouping.of(np.array([*map(len, listed)])).pad(torch.from_numpy(numbers), -1)
        return Offered(self.batch(rows, [text for _, text in new.values()]), slots, scale)

    def _named(self, texts: NDArray, new_answers: Sequence[str]) -> Tensor:
        vocabulary, each = self.frozen.vocabulary, []
        new = spellings_of(new_answers, len(vocabulary.answers))
        for text in texts.tolist():
            if text not in self._names:
                self._names[text] = named_in(tokenize(self.texts[text]), vocabulary.spellings)
            more = named_in(tokenize(self.texts[text]), new) if new else []
            each.append([*self._names[text], *more])
        width = max(1, *map(len, each))
        return torch.from_numpy(np.array([[*one, *[(0, 0)] * (width - len(one))] for one in each]))

    def _words(self, texts: NDArray) -> Words:
        owner, position = unroll(self._lengths[texts])
        tokens = self._tokens[self._starts[texts][owner] + position]
        unseen = self._unseen[(-tokens).clip(0)] if tokens.min() < 0 else None
        return Words.of(tokens.clip(0), self._lengths[texts], unseen)
