"""BLIP's question encoder and answer decoder, on a picture's stored features."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.encoders.pretrained.linear import Linear, native_dtype
from pipeline.encoders.pretrained.source import Config
from pipeline.encoders.pretrained.tokens import TOKENIZER, Packed, Splitter, packed
from pipeline.encoders.pretrained.transformer import Parts, TextTransformer
from pipeline.system.tensors import Tensors

LIKELIEST = 32  # tokens, which make up the meaning of an answer


class Reading(NamedTuple):
    """What BLIP makes of B questions, in float32.

    With `first_tokens`' rows and biases, the log-probabilities of the answers' first tokens are
    `answer @ rows.T + biases - normalizer[:, None]`.
    """

    question: Tensor  # (B, C) the encoder's state at the first token
    answer: Tensor  # (B, C) the decoder's state, from which the answer's first token is chosen
    normalizer: Tensor  # (B,) log-sum-exp of that token's logits over the vocabulary
    meaning: Tensor  # (B, C) of the tokens that it would say, to compare with `meanings`


class Blip:
    """Results are on the device. Threads may share one. `int8` is for the encoder, on a CPU.

    Only the products are in `dtype`: sums and norms stay in float32, since the decoder's early
    states barely differ from one question to the next.
    """

    def __init__(
        self,
        config: Config,
        weights: Tensors,
        device: torch.device,
        dtype: torch.dtype | None = None,
        int8: bool = False,
    ) -> None:
        self.device, self._shape = device, config["text"]
        parts = Parts(weights, self._shape, device, dtype or native_dtype(device))
        self._split = Splitter(weights[TOKENIZER])
        self._encoder = TextTransformer(parts.under("encoder.")._replace(int8=int8))
        self._decoder = TextTransformer(parts.under("decoder."))
        self._transform = parts.linear("head.transform", self._shape["activation"])
        self._norm = parts.norm("head.norm")
        self._rows = weights.get("head.words.weight", weights["decoder.words"])
        self._biases, self.units = weights["head.words.bias"], self._rows.shape[1]
        self._logits = Linear(self._rows, self._biases, device, parts.dtype)

    @torch.no_grad()
    def read(self, features: Tensor, questions: Sequence[str]) -> Reading:
        """`features` are one picture's, (K, C). Give all its questions at once: they share work.

        A few questions need no keys or values of the picture, so one more later costs little.
        """
        if not questions:
            nothing = torch.empty(0, self.units, device=self.device)
            return Reading(nothing, nothing, nothing[:, 0], nothing)
        rows, first = self._split(questions), self._shape["first"]
        rows = [ids or [self._shape["end"]] for ids in rows]
        rows = rows if first is None else [[first, *ids[1:]] for ids in rows]
        picture = self._encoder.context(features.to(self.device), sum(map(len, rows)))
        parts = (
            self._answer(p, self._encoder.read(p, context=picture))
            for p in packed(rows, self.device)
        )
        return Reading(*map(torch.cat, zip(*parts, strict=True)))

    def first_tokens(self, answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The output layer's (A, C) rows and (A,) biases for each answer's first token."""
        ids = [tokens[0] for tokens in self._tokens(answers)]
        return self._rows[ids].to(self.device, torch.float32), self._biases[ids].to(self.device)

    def meanings(self, answers: Sequence[str]) -> Tensor:
        """(A, C), of unit length. In the output layer, "sofa" is near "couch"."""
        each = [self._directions(torch.tensor(ids)).mean(0) for ids in self._tokens(answers)]
        return normalize(torch.stack(each))

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids or [self._shape["end"]] for ids in self._split(texts, marks=False)]

    @cached_property
    def _centre(self) -> Tensor:
        return self._rows[:: max(1, len(self._rows) // 4096)].float().mean(0)

    def _directions(self, ids: Tensor) -> Tensor:
        return normalize(self._rows[ids.cpu()] - self._centre, dim=-1).to(self.device)

    def _answer(self, questions: Packed, states: Tensor) -> Reading:
        """One step of the decoder for each question, from the questions' (T, C) states."""
        # One token for each question always fits in one pack, since the questions did.
        (starts,) = packed([[self._shape["start"]]] * len(questions.firsts), self.device)
        context = self._decoder.context(states, len(starts.ids))
        context = context._replace(mask=starts.owners[:, None] == questions.owners)
        answer = self._norm(self._transform(self._decoder.read(starts, True, context)).float())
        logits = self._logits(answer).float()
        likeliest = logits.topk(min(LIKELIEST, logits.shape[1]))
        meaning = likeliest.values.softmax(1)[:, None] @ self._directions(likeliest.indices)
        return Reading(
            states[questions.firsts], answer, logits.logsumexp(1), normalize(meaning[:, 0])
        )
