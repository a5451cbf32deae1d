"""Pretrained word vectors: MiniLM's or GloVe by name, or any file in GloVe's text format."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.questions.tokens import MAX_WORDS, tokenize
from pipeline.system.console import say
from pipeline.system.hub import fetch
from pipeline.text.pieces import Pieces
from pipeline.text.vocabulary import Vocabulary

WORD_UNITS = 300
RANDOM_SCALE = 0.4  # the spread of GloVe's own values
GLOVE = {"glove": "glove.6B", "glove.6b": "glove.6B", "glove.840b": "glove.840B.300d"}


class Vectors(NamedTuple):
    words: Tensor
    answers: Tensor
    pieces: Pieces | None  # gives vectors to words outside the vocabulary


def answer_words(answer: str) -> list[str]:
    return tokenize(answer)[:MAX_WORDS] or [answer]


def check_source(source: str) -> None:
    if source.lower() not in ("minilm", "none", *GLOVE):
        _locate(source)


def initial_vectors(vocabulary: Vocabulary, source: str, seed: int) -> Vectors:
    """A vector for each question word, and for each answer the mean of its words' vectors.

    They are pretrained where the source has the word, and random elsewhere. Word 0 gets zero.
    """
    asked, parts = vocabulary.words, [*map(answer_words, vocabulary.answers)]
    words, found, pieces = list(dict.fromkeys(chain(asked, *parts))), {}, None
    if source.lower() == "minilm":
        pieces = Pieces.of_minilm(RANDOM_SCALE)
        found = pieces.vectors(words[1:])
    elif source.lower() != "none":
        read = read_vectors(_locate(source), set(words))
        found = {word: torch.from_numpy(vector) for word, vector in read.items()}
    units = len(next(iter(found.values()))) if found else WORD_UNITS
    random = torch.Generator().manual_seed(seed)
    vectors = torch.randn(len(words), units, generator=random) * RANDOM_SCALE
    number_of = {word: number for number, word in enumerate(words)}
    for word, vector in found.items():
        vectors[number_of[word]] = vector
    vectors[0] = 0
    if found:
        known = len(found.keys() & asked)
        say(f"{source} has vectors for {known:,} of {len(asked) - 1:,} words.")
    answers = [vectors[[number_of[word] for word in part]].mean(0) for part in parts]
    return Vectors(vectors[: len(asked)], torch.stack(answers), pieces)


def _locate(source: str) -> Path:
    if source.lower() in GLOVE:
        mend = "pass a local copy as --set word_vectors=FILE, or --set word_vectors=none"
        return fetch("stanfordnlp/glove", f"{GLOVE[source.lower()]}.zip", mend)
    if not Path(source).expanduser().is_file():
        raise PipelineError(
            f"There is no word vector file '{source}'. word_vectors takes a file, none, minilm, "
            f"{', '.join(GLOVE)}."
        )
    return Path(source).expanduser()


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip" and not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            yield file
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith((".txt", ".vec"))]
            names = [name for name in names if "300d" in name] or names
            if len(names) != 1:
                raise PipelineError(f"{path} has {len(names)} vector files. Unpack the one to use.")
            with archive.open(names[0]) as member:
                yield member
    except zipfile.BadZipFile as error:
        raise PipelineError(f"{path} is damaged ({error}). Download it again.") from None


def read_vectors(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    """Stream the file, and parse the numbers of wanted words only."""
    found: dict[str, np.ndarray] = {}
    units = 0
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if not (start := line.split(None, 1)):
                continue
            if not units:
                units = len(line.split()) - 1
                if units < 2:  # word2vec's and fastText's header of two counts
                    units = 0
                    continue
            spelt = start[0].decode("utf-8-sig", errors="replace")
            # A cased file's "Paris" serves for "paris", unless it has that too.
            if (word := spelt.lower()) not in wanted or (word in found and word != spelt):
                continue
            values = line.split()[1:]
            if len(values) > units:  # a longer entry: some words of the 840B file hold spaces
                continue
            try:
                found[word] = np.asarray_chkfinite(values, np.float32).reshape(units)
            except ValueError:
                raise PipelineError(
                    f"{path}, row {number}: expected a word and {units} numbers, as in GloVe's "
                    "text files."
                ) from None
    if not found:
        raise PipelineError(
            f"{path} has none of the questions' words. It must be text in GloVe's format: on each "
            "line, a word and then its numbers."
        )
    return found
