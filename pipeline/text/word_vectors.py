"""Pretrained word vectors: MiniLM's or GloVe by name, or any file in GloVe's text format."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.questions.tokens import MAX_WORDS, tokenize
from pipeline.system.console import say
from pipeline.system.hub import fetch
from pipeline.text.vocabulary import Vocabulary

WORD_UNITS = 300
RANDOM_SCALE = 0.4  # the spread of GloVe's own values
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GLOVE = {"glove": "glove.6B", "glove.6b": "glove.6B", "glove.840b": "glove.840B.300d"}


def initial_vectors(vocabulary: Vocabulary, source: str, seed: int) -> tuple[Tensor, Tensor]:
    """A vector for each question word, and for each answer the mean of its words' vectors.

    They are pretrained where the source has the word, and random elsewhere. Unknown words get zero.
    """
    asked = vocabulary.words
    parts = [tokenize(answer)[:MAX_WORDS] or [answer] for answer in vocabulary.answers]
    words, found = list(dict.fromkeys(chain(asked, *parts))), {}
    if source.lower() == "minilm":
        found = _minilm(words[1:])
    elif source.lower() != "none":
        found = read_vectors(_locate(source), set(words))
    units = len(next(iter(found.values()))) if found else WORD_UNITS
    random = torch.Generator().manual_seed(seed)
    vectors = torch.randn(len(words), units, generator=random) * RANDOM_SCALE
    number_of = {word: number for number, word in enumerate(words)}
    for word, vector in found.items():
        vectors[number_of[word]] = torch.from_numpy(vector)
    vectors[0] = 0
    if found:
        known = len(found.keys() & asked)
        say(f"{source} has vectors for {known:,} of {len(asked) - 1:,} words.")
    answers = [vectors[[number_of[word] for word in part]].mean(0) for part in parts]
    return vectors[: len(asked)], torch.stack(answers)


def _minilm(words: Sequence[str]) -> dict[str, np.ndarray]:
    """The mean of each word's pieces in MiniLM's embedding table. Its encoder is not used."""
    mend = "train from random word vectors with --set word_vectors=none"
    tokenizer = Tokenizer.from_file(str(fetch(MINILM, "tokenizer.json", mend)))
    tokenizer.no_padding()
    with safe_open(fetch(MINILM, "model.safetensors", mend), "np") as file:
        table = file.get_tensor("embeddings.word_embeddings.weight")
    table = table - table.mean(0)
    table *= RANDOM_SCALE / table.std()
    unknown, found = tokenizer.token_to_id("[UNK]"), {}
    for word in words:
        pieces = tokenizer.encode(word, add_special_tokens=False).ids
        if pieces and unknown not in pieces:
            found[word] = table[pieces].mean(0)
    return found


def _locate(source: str) -> Path:
    if source.lower() in GLOVE:
        mend = "pass a local copy as --set word_vectors=FILE, or --set word_vectors=none"
        return fetch("stanfordnlp/glove", f"{GLOVE[source.lower()]}.zip", mend)
    if not Path(source).expanduser().is_file():
        raise PipelineError(
            f"There is no word vector file '{source}'. word_vectors takes a file, none, minilm,  "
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
