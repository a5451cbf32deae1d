"""A vector for any word: the mean of its pieces in MiniLM's embedding table."""

from collections.abc import Sequence

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

from pipeline.settings import MINILM
from pipeline.system.hub import fetch
from pipeline.system.tensors import Tensors


class Pieces:
    def __init__(self, tensors: Tensors) -> None:
        """`tensors` are what a run keeps, so that it reads new words alone and offline."""
        self.tensors = tensors
        self.tokenizer = Tokenizer.from_buffer(tensors["tokenizer"].numpy().tobytes())
        self.tokenizer.no_padding()

    @classmethod
    def of_minilm(cls, spread: float) -> Pieces:
        mend = "train from random word vectors with --set word_vectors=none"
        tokenizer = bytearray(fetch(MINILM, "tokenizer.json", mend).read_bytes())
        with safe_open(fetch(MINILM, "model.safetensors", mend), "pt") as file:
            table = file.get_tensor("embeddings.word_embeddings.weight")
        table = table - table.mean(0)
        table = table.mul_(spread / table.std()).half()
        return cls({"table": table, "tokenizer": torch.frombuffer(tokenizer, dtype=torch.uint8)})

    def vectors(self, words: Sequence[str]) -> dict[str, Tensor]:
        """Of the words that the table can spell."""
        unknown, found = self.tokenizer.token_to_id("[UNK]"), {}
        for word in words:
            pieces = self.tokenizer.encode(word, add_special_tokens=False).ids
            if pieces and unknown not in pieces:
                found[word] = self.tensors["table"][pieces].float().mean(0)
        return found
