"""Whether a picture or a question is like those that a run was trained on.

Each becomes a unit vector, and is unfamiliar if it lies further from the training vectors' Gaussian
than nearly all held-out ones did. A question's distance also grows with its new words, and with its
angle to the nearest topic: one Gaussian of freely written questions is wide enough for any field.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.data.examples import Examples, Questions, cache_folders
from pipeline.data.frozen import Sentences
from pipeline.data.images import FeatureSource
from pipeline.data.splits import Located
from pipeline.encoders.spec import Identity
from pipeline.runs.folder import FAMILIARITY
from pipeline.settings import ModelSettings
from pipeline.system.tensors import Tensors, prefixed, save_tensors, under
from pipeline.text.vocabulary import Vocabulary

KINDS = ("picture", "question")
#: Nothing is kept that fewer pictures have in common.
COMMON = 5
MOST_PICTURES, MOST_QUESTIONS, TOGETHER, FOLDS = 1024, 4096, 32, 5
MOST_AXES, VECTORS_PER_AXIS, MOST_LEVERAGE = 128, 8, 0.5
PICTURE_QUANTILE, QUESTION_QUANTILE = 0.98, 0.975
SMALL = 5  # a sample of this size has its limit doubled
PICTURE_MARGIN = 0.004  # int8 moves a distance by up to 0.0035, with either SigLIP
ALIKE_MARGIN = 0.1  # over their number: a few near twins show little of how the next may vary
#: The margin for up to so many wordings. It is half as large where only words count.
QUESTION_MARGIN, TEMPLATES = 0.4, 12
TEXTS_PER_TOPIC, FEWEST_FOR_TOPICS, ROUNDS = 10, 1000, 5
TOPICS_QUANTILE = 0.965  # a fold has fewer topics, so its distances overstate those to come
NEW_WORD = 3  # standard deviations of the held-out distances, where there are topics


def picture_vectors(features: Tensor) -> Tensor:
    """From (I, K, C) to (I, 2C). The root keeps a few large channels from deciding alone."""
    pooled = torch.cat([features.mean(1), features.std(1, correction=0)], 1)
    return pooled.sign() * pooled.abs().sqrt()


def distances(vectors: Tensor, gaussian: Tensors) -> Tensor:
    """The squared Mahalanobis distance, in units of the variance outside the Gaussian's axes.

    Where there are topics, the cosine distance to the nearest is added.
    """
    centred = normalize(vectors) - gaussian["mean"]
    found = centred.square().sum(1) - (centred @ gaussian["axes"].float().T).square().sum(1)
    if "topics" in gaussian:
        found = found + 1 - (normalize(centred) @ gaussian["topics"].float().T).amax(1)
    return found


def question_distances(new_shares: Tensor, sentences: Tensor | None, gaussian: Tensors) -> Tensor:
    """`new_shares` has each question's share of words that training never saw."""
    found = new_shares
    if "new_word" in gaussian:
        found = found.maximum(found.ceil() * gaussian["new_word"])
    if "mean" in gaussian and sentences is not None:
        found = found + distances(sentences.float(), gaussian)
    return found


def unfamiliar(known: Tensors, examples: Examples, rows: NDArray) -> list[list[str]]:
    """For each row, which of `KINDS` are. `known` is what `learn` kept of the examples' run."""
    images, image_of = np.unique(examples.image_of[rows], return_inverse=True)
    texts, text_of = np.unique(examples.text_of[rows], return_inverse=True)
    sentences = None if examples._sentences is None else examples._sentences[texts]
    pictures = far_pictures(known, examples.source, [examples.keys[at] for at in images])
    asked = [examples.texts[at] for at in texts]
    questions = far_questions(known, examples.frozen.vocabulary, asked, sentences)
    return [
        [*compress(KINDS, row)] for row in zip(pictures[image_of], questions[text_of], strict=True)
    ]


def far_pictures(known: Tensors, source: FeatureSource, keys: Sequence[str]) -> NDArray:
    if not (gaussian := under("picture.", known)):
        return np.zeros(len(keys), bool)
    found = torch.cat([distances(block, gaussian) for block in _pictures(source, keys)])
    return (found > gaussian["limit"]).numpy()


def far_questions(
    known: Tensors, vocabulary: Vocabulary, texts: Sequence[str], sentences: Tensor | None
) -> NDArray:
    if not (gaussian := under("question.", known)):
        return np.zeros(len(texts), bool)
    words, lengths = vocabulary.encode(texts)
    found = question_distances(_shares(words == 0, lengths), sentences, gaussian)
    return (found > gaussian["limit"]).numpy()


def learn(
    folder: Path,
    training: Located,
    store: FeatureSource,
    encoder: str,
    vocabulary: Vocabulary,
    sentences: Sentences | None,
) -> None:
    """Keep in a run's `folder` what its inputs are like. `encoder` is from `encoder_of`."""
    asked, known = Questions(training.table, training.images, store), Tensors()
    read = sentences and partial(sentences, folders=cache_folders(store, folder))
    if len(asked.keys) >= COMMON:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            known |= prefixed("picture.", _learn_pictures(asked) if encoder else {})
            known |= prefixed("question.", _learn_questions(asked, vocabulary, read))
    save_tensors(folder / FAMILIARITY, known, encoder)


def encoder_of(identity: Identity, model: ModelSettings) -> str:
    """The hash of its weights. Empty for imported features, or a model that does not look."""
    return getattr(identity, "weights", "") if model.image else ""


def pictures_asked(asked: Questions) -> NDArray:
    """For each text, of how many pictures it was asked."""
    pairs = np.unique(asked.text_of.astype(np.int64) * len(asked.keys) + asked.image_of)
    return np.bincount(pairs // len(asked.keys), minlength=len(asked.texts))


def _learn_pictures(asked: Questions) -> Tensors:
    keys = sorted(asked.keys)[:MOST_PICTURES]  # hashes, so this is a random sample
    vectors, each = torch.cat([*_pictures(asked.source, keys)]), torch.arange(len(keys))
    gaussian, held = _cross_validated(vectors, each, each)
    margin = PICTURE_MARGIN + ALIKE_MARGIN / len(keys)
    return gaussian | {"limit": _limit(held, PICTURE_QUANTILE) + margin}


def _learn_questions(
    asked: Questions, vocabulary: Vocabulary, read: Callable[[list[str]], Tensor] | None
) -> Tensors:
    common = pictures_asked(asked) >= COMMON
    rows = torch.randperm(len(asked))[:MOST_QUESTIONS].numpy()
    # A word that was asked of one picture only would be new, had that picture been held out.
    words, lengths = vocabulary.encode(asked.texts)
    text_of_word = np.repeat(np.arange(len(lengths)), lengths)
    first, last = (
        _largest(_largest(sign * asked.image_of, asked.text_of)[text_of_word], words) * sign
        for sign in (-1, 1)
    )
    held = _shares((first == last)[words], lengths)[asked.text_of[rows]]
    texts, text_of = np.unique(asked.text_of[rows], return_inverse=True)
    gaussian, usual = Tensors(), 0.0
    if read and (common[texts].any() or len(texts) >= 2 * COMMON):
        vectors = read([asked.texts[at] for at in texts]).float()
        picture_of = torch.from_numpy(asked.image_of[rows]).long()
        public = torch.from_numpy(common[texts])
        gaussian, far = _cross_validated(vectors, torch.from_numpy(text_of), picture_of, public)
        if "topics" in gaussian:
            gaussian["new_word"] = NEW_WORD * far.std()
        held = question_distances(held, None, gaussian) + far
        usual = max(distances(vectors[public], gaussian).tolist(), default=0.0)
    # Held-out copies of a few templates show nothing of how a wording may vary.
    margin = (
        QUESTION_MARGIN * min(1, (TEMPLATES / len(asked.texts)) ** 0.5) / (1 if gaussian else 2)
    )
    quantile = TOPICS_QUANTILE if "topics" in gaussian else QUESTION_QUANTILE
    limit = _limit(held, quantile).clamp_min(usual + margin)
    return gaussian | {"limit": limit}


def _limit(held: Tensor, quantile: float) -> Tensor:
    """A small sample's largest distances understate those to come."""
    return held.quantile(quantile) * (1 + SMALL / len(held))


def _cross_validated(
    vectors: Tensor, vector_of: Tensor, picture_of: Tensor, public: Tensor | None = None
) -> tuple[Tensors, Tensor]:
    """The Gaussian, and each example's distance from one that was fitted without its fold.

    `public` comes with questions. Only the vectors that it marks may be recognisable in the result.
    """
    vectors, kept = normalize(vectors), torch.arange(len(vectors))
    owner = torch.zeros(len(vectors)).long().scatter_reduce(0, vector_of, picture_of, "amax")
    while True:
        if public is not None and public.any():
            rare = kept[~public[kept]]
            if len(owner[rare].unique()) < COMMON:  # less the public ones, the mean would be these
                kept = kept[public[kept]]
        gaussian, leverage = _gaussian(vectors[kept])
        is_safe = leverage <= MOST_LEVERAGE  # an axis would point at any other
        if (is_safe := is_safe if public is None else is_safe | public[kept]).all():
            break
        kept = kept[is_safe]

    def with_topics(fitted: Tensors, some: Tensor) -> Tensors:
        if public is None or len(kept) < FEWEST_FOR_TOPICS:
            return fitted
        return fitted | {
            "topics": _topics(vectors[some] - fitted["mean"], owner[some], public[some])
        }

    held, fold_of = torch.zeros(len(vector_of)), picture_of % FOLDS
    for fold in fold_of.unique():
        seen = kept[torch.isin(kept, vector_of[fold_of != fold])]
        without = _gaussian(vectors[seen], len(gaussian["axes"]))[0] if len(seen) else gaussian
        own = vectors[vector_of[fold_of == fold]]
        held[fold_of == fold] = distances(own, with_topics(without, seen if len(seen) else kept))
    return with_topics(gaussian, kept), held


def _topics(vectors: Tensor, owner: Tensor, public: Tensor) -> Tensor:
    """Spherical k-means. `owner` has a picture that each was asked of.

    A centre takes one rare question of a picture, and none unless `COMMON` pictures give one.
    """
    vectors = normalize(vectors)
    centres = vectors[torch.randperm(len(vectors))[: len(vectors) // TEXTS_PER_TOPIC + 1]]
    for _ in range(ROUNDS):
        topic = (vectors @ centres.T).argmax(1)
        pairs = (owner * len(centres) + topic).where(~public, -1)
        rare = torch.from_numpy(np.unique(pairs.numpy(), return_index=True)[1])
        rare, counted = rare[~public[rare]], public.clone()
        counted[rare] = topic[rare].bincount()[topic[rare]] >= COMMON
        sums = torch.zeros_like(centres).index_add(0, topic[counted], vectors[counted])
        centres = normalize(sums[sums.any(1)] if counted.any() else sums[:1])
    return centres.half()


def _gaussian(vectors: Tensor, rank: int | None = None) -> tuple[Tensors, Tensor]:
    """Probabilistic PCA, and how much of the axes each vector makes, from 0 to 1.

    A full covariance of few vectors would span them all, and so give each away. This has far fewer
    axes than vectors.
    """
    (count, units), mean = vectors.shape, vectors.mean(0)
    centred, most = vectors - mean, min(MOST_AXES, count // 4, units // 2)
    u, s, v = torch.svd_lowrank(centred, max(most, 1))
    if rank is None:  # a few pictures of a few kinds need an axis for each kind
        shared = int((u.square().cumsum(1).amax(0) <= MOST_LEVERAGE / 2).sum())
        rank = max(count // VECTORS_PER_AXIS, shared)
    rank = min(rank, most, int((s > 1e-3).sum()))
    variances = s[:rank].square()
    rest = (centred.square().sum() - variances.sum()).clamp_min(0) / (units - rank)
    axes = v[:, :rank].T * (variances / (variances + rest)).sqrt()[:, None]
    return {"mean": mean, "axes": axes.half()}, u[:, :rank].square().sum(1)


def _pictures(source: FeatureSource, keys: Sequence[str]) -> Iterator[Tensor]:
    for start in range(0, len(keys), TOGETHER):
        yield picture_vectors(source.read_coded(keys[start : start + TOGETHER])[0].decode())


def _shares(marked: NDArray, lengths: NDArray) -> Tensor:
    """Of each text's words, which lie end to end."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return torch.from_numpy(np.bincount(owner, marked, len(lengths)) / lengths.clip(1)).float()


def _largest(values: NDArray, groups: NDArray) -> NDArray:
    """Of each group."""
    largest = np.full(groups.max() + 1, values.min())
    np.maximum.at(largest, groups, values)
    return largest
