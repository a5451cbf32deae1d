"""A tokenizer kept as a tensor, and texts laid end to end so that no work goes on padding."""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers, processors
from torch import Tensor

from pipeline.encoders.pretrained.source import Source, quiet_transformers
from pipeline.errors import PipelineError

TOKENIZER = "tokenizer"
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")
ROWS = 256  # tokens in one pass: attention's cost grows with their square


def read_tokenizer(source: Source) -> Tokenizer | None:
    if (path := source.find(*VOCABULARIES)) is None:
        return None
    with suppress(PipelineError):  # an older form may be cached, and this one still on the Hub
        path = source.find(VOCABULARIES[0]) or path
    if path.name != VOCABULARIES[0]:
        return _converted(source)
    return Tokenizer.from_str(path.read_text("utf-8-sig"))


def _converted(source: Source) -> Tokenizer:
    """From the files of a tokenizer that was saved before there was tokenizer.json."""
    try:
        found = quiet_transformers().AutoTokenizer.from_pretrained(
            source.folder or source.name, trust_remote_code=False
        )
        return (
            _siglip(found) if type(found).__name__ == "SiglipTokenizer" else found.backend_tokenizer
        )
    except (ImportError, OSError) as error:
        raise PipelineError(
            f"'{source.name}' has no tokenizer.json, and its tokenizer cannot be converted "
            f"({type(error).__name__}). Add that file, or pip install sentencepiece protobuf."
        ) from error


def _siglip(slow: Any) -> Tokenizer:
    """transformers saves SigLIP's as a SentencePiece model only, and has no converter for it."""
    from transformers.convert_slow_tokenizer import SpmConverter

    class Converter(SpmConverter):
        handle_byte_fallback = True

    made, end = Converter(slow).converted(), (slow.eos_token, slow.eos_token_id)
    marks = Regex(f"[{re.escape(string.punctuation)}]")
    plain = [normalizers.Replace(marks, ""), normalizers.Replace(Regex(r"\s+"), " ")]
    made.normalizer = normalizers.Sequence([*plain, normalizers.Strip(), made.normalizer])
    made.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    return made


def as_tensor(tokenizer: Tokenizer, longest: int, words: int) -> Tensor:
    """`words` is the number of rows in the model's table of words."""
    if (needed := max(tokenizer.get_vocab().values()) + 1) > words:
        raise ValueError(f"the tokenizer has {needed:,} tokens, and the model {words:,}")
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest)
    return torch.frombuffer(bytearray(tokenizer.to_str().encode()), dtype=torch.uint8)


class Splitter:
    """Texts to token ids, with the tokenizer's marks at both ends."""

    def __init__(self, stored: Tensor) -> None:
        self._tokenizer = Tokenizer.from_buffer(stored.cpu().numpy().tobytes())

    def __call__(self, texts: Sequence[str], marks: bool = True) -> list[list[int]]:
        # One at a time: a batch would start a pool of threads, which warns after a fork.
        # Half of a surrogate pair, as an undecodable argument has, is refused by the tokenizer.
        whole = (text.encode(errors="replace").decode() for text in texts)
        return [self._tokenizer.encode(text, add_special_tokens=marks).ids for text in whole]


class Packed(NamedTuple):
    """Several texts as one row of T tokens."""

    texts: slice  # which of all the texts
    ids: Tensor  # (T,)
    places: Tensor  # (T,) each token's position in its text
    owners: Tensor  # (T,) its text, counted within `texts`
    firsts: Tensor  # (B,) where each text starts
    lengths: list[int]

    def mask(self, causal: bool = False) -> Tensor:
        """(T, T) whether a token sees another."""
        same = self.owners[:, None] == self.owners
        return same.tril() if causal else same

    def split(self, states: Tensor) -> list[Tensor]:
        """(T, ...) to each text's rows."""
        return list(states.split(self.lengths))


def packed(texts: Sequence[Sequence[int]], device: torch.device) -> Iterator[Packed]:
    start, used = 0, 0
    for end, ids in enumerate(texts):
        if used and used + len(ids) > ROWS:
            yield _pack(texts, slice(start, end), device)
            start, used = end, 0
        used += len(ids)
    if start < len(texts):
        yield _pack(texts, slice(start, len(texts)), device)


def _pack(texts: Sequence[Sequence[int]], part: slice, device: torch.device) -> Packed:
    lengths = [len(ids) for ids in texts[part]]
    rows = [(i, place, n) for n, ids in enumerate(texts[part]) for place, i in enumerate(ids)]
    ids, places, owners = torch.from_numpy(np.array(rows, np.int64)).to(device).unbind(1)
    firsts = torch.tensor([0, *lengths[:-1]], device=device).cumsum(0)
    return Packed(part, ids, places, owners, firsts, lengths)
