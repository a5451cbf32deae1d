"""From a table of questions to batches, grouped by image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.errors import PipelineError, examples
from pipeline.models.grouping import Grouping, Words, unroll
from pipeline.models.network import Batch
from pipeline.questions.matching import ImageMatcher
from pipeline.questions.table import distinct
from pipeline.store.reader import FeatureStore
from pipeline.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Images:
    """The stored image of each question of a table."""

    names: list[str]
    keys: list[str]  # distinct, in order of first appearance
    of_question: NDArray[np.int64]

    @classmethod
    def find(cls, table: pa.Table, store: FeatureStore, matcher: ImageMatcher) -> "Images":
        """Stop if any question's image is missing: leaving it out would change every score."""
        references, reference_of = distinct(table["image"])
        matched, ready = [matcher.match(reference) for reference in references], set(store.images)
        if missing := [at for at, name in enumerate(matched) if name not in ready]:
            mend = (
                store.why_lacking()
                if any(matched[at] for at in missing)
                else f"The store has {len(ready):,} images ({examples(store.images, 2)}). Run "
                "`pipeline extract` on the folder with the others, or mend the questions."
            )
            raise PipelineError(
                f"{int(np.isin(reference_of, missing).sum()):,} of {len(table):,} questions ask "
                f"about {len(missing):,} images that are missing from {store.path}: "
                f"{examples([references[at] for at in missing])}. {mend}"
            )
        found = [name for name in matched if name]
        keys = store.keys(found)
        names = dict(zip(keys, found, strict=True))
        numbers = {key: number for number, key in enumerate(names)}
        of_reference = np.array([numbers[key] for key in keys], np.int64)
        return cls(list(names.values()), list(names), of_reference[reference_of])


class Examples:
    """Questions as numbers, with the store that has their images."""

    def __init__(
        self, table: pa.Table, images: Images, vocabulary: Vocabulary, store: FeatureStore | None
    ) -> None:
        """Without a `store`, batches have no features."""
        self.images, self._store = images, store
        texts, self._text_of = distinct(table["question"])
        self._tokens, self._lengths = vocabulary.encode(texts)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def __len__(self) -> int:
        return len(self._text_of)

    def batch(self, rows: NDArray) -> Batch:
        """Neighbouring rows on one image share its features, and all the work on them."""
        texts, images = self._text_of[rows], self.images.of_question[rows]
        owner, position = unroll(self._lengths[texts])
        words = Words.of(self._tokens[self._starts[texts][owner] + position], self._lengths[texts])
        firsts = np.flatnonzero(np.diff(images, prepend=-1))
        grouping = Grouping.of(np.diff(firsts, append=len(rows)))
        if self._store is None:
            return Batch(words, grouping, None, None)
        coded, mask = self._store.read_coded([self.images.keys[i] for i in images[firsts]])
        return Batch(words, grouping, coded, mask)


def shuffled_plan(
    images: NDArray, batch_size: int, group_size: int, seed: Sequence[int]
) -> list[NDArray]:
    """Every question once. Each image's are dealt into even groups, and the groups shuffled."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(images))
    order = order[np.argsort(images[order], kind="stable")]
    counts = np.bincount(images)
    image, position = unroll(counts)
    groups = -(-counts // group_size)
    group = (np.cumsum(groups) - groups)[image] + position % groups[image]
    order = order[np.argsort(random.permutation(groups.sum())[group], kind="stable")]
    # Even batches: a last one of two questions would take as large a step as a full one.
    return np.array_split(order, -(-len(order) // batch_size))


def ordered_plan(images: NDArray, batch_size: int, most_images: int) -> list[NDArray]:
    """Every question once, image after image. Like images are neighbours, for less padding."""
    order = np.lexsort((images, np.bincount(images)[images]))
    image_number = np.cumsum(np.diff(images[order], prepend=-1) != 0)
    plan, start = [], 0
    while start < len(order):
        limit = int(np.searchsorted(image_number, image_number[start] + most_images))
        plan.append(order[start : min(start + batch_size, limit)])
        start += len(plan[-1])
    return plan
