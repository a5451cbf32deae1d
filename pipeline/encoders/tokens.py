"""A tokenizer kept as a tensor, and batches of texts in which no work goes on padding."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, normalizers, processors
from torch import Tensor

from pipeline.encoders.checkpoint import Checkpoint
from pipeline.encoders.interface import library
from pipeline.errors import PipelineError

TOKENIZER, SETTINGS = "tokenizer", "tokenizer_config.json"
OLDER = ("vocab.txt", "vocab.json", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
TOKENS_TOGETHER = 1024


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    if path := checkpoint.find("tokenizer.json"):
        return Tokenizer.from_str(path.read_text("utf-8-sig"))
    if not (older := [path for name in OLDER if (path := checkpoint.find(name))]):
        return None
    for name in (SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json"):
        checkpoint.find(name)
    try:
        with library("transformers") as transformers:
            found = transformers.AutoTokenizer.from_pretrained(
                older[0].parent, trust_remote_code=False
            )
            return (
                _siglip(found)
                if type(found).__name__ == "SiglipTokenizer"
                else found.backend_tokenizer
            )
    except (ImportError, OSError) as error:
        raise PipelineError(
            f"'{checkpoint.name}' has no tokenizer.json, and its tokenizer cannot be converted "
            f"({type(error).__name__}). Add that file, or pip install sentencepiece protobuf."
        ) from error


def special_token(checkpoint: Checkpoint, tokenizer: Tokenizer, kind: str) -> int | None:
    """By the tokenizer's own settings, since config.json often names another than was used."""
    token = checkpoint.json(SETTINGS).get(f"{kind}_token")
    token = token["content"] if isinstance(token, dict) else token
    return tokenizer.token_to_id(token) if token else None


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


def by_length(
    rows: Sequence[list[int]], network: Callable[[Tensor], Tensor], device: torch.device
) -> Tensor:
    """Each text's vector, in float32. `network` gets (B, T) ids of texts that are equally long."""
    groups: dict[int, list[int]] = {}
    for number, ids in enumerate(rows):
        groups.setdefault(len(ids), []).append(number)
    vectors: dict[int, Tensor] = {}
    for length, numbers in groups.items():
        step = max(1, TOKENS_TOGETHER // length)
        for start in range(0, len(numbers), step):
            some = numbers[start : start + step]
            found = network(torch.tensor([rows[n] for n in some], device=device))
            vectors.update(zip(some, found.to(torch.float32, copy=True), strict=True))
    return torch.stack([vectors[n] for n in range(len(rows))])
