"""BLIP's question encoder and answer decoder, on a picture's stored features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.encoders.pretrained.linear import Linear, native_dtype
from pipeline.encoders.pretrained.source import Config
from pipeline.encoders.pretrained.tokens import TOKENIZER, Packed, Splitter, packed
from pipeline.encoders.pretrained.transformer import Parts, TextTransformer
from pipeline.system.tensors import Tensors


class Reading(NamedTuple):
    """What BLIP makes of B questions, in float32.

    With `first_tokens`' rows and biases, the log-probabilities of the answers' first tokens are
    `answer @ rows.T + biases - normalizer[:, None]`.
    """

    question: Tensor  # (B, C) the encoder's state at the first token
    answer: Tensor  # (B, C) the decoder's state, from which the answer's first token is chosen
    normalizer: Tensor  # (B,) log-sum-exp of that token's logits over the vocabulary
    states: list[Tensor]  # each question's (N, C) states, which the decoder attends to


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
            return Reading(nothing, nothing, nothing[:, 0], [])
        rows, first = self._split(questions), self._shape["first"]
        rows = [ids or [self._shape["end"]] for ids in rows]
        rows = rows if first is None else [[first, *ids[1:]] for ids in rows]
        picture = self._encoder.context(features.to(self.device), sum(map(len, rows)))
        states: list[Tensor] = []
        answers = []
        for part in packed(rows, self.device):
            found = part.split(self._encoder.read(part, context=picture))
            starts = next(packed([[self._shape["start"]]] * len(found), self.device))
            answers.append(self._decode(starts, found, range(len(found))))
            states += found
        answer = torch.cat(answers)
        normalizer = torch.cat([self._logits(x).float().logsumexp(1) for x in answers])
        return Reading(torch.stack([state[0] for state in states]), answer, normalizer, states)

    def first_tokens(self, answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The output layer's (A, C) rows and (A,) biases for each answer's first token."""
        ids = [tokens[1] for tokens in self._answers(answers)]
        return self._rows[ids].to(self.device, torch.float32), self._biases[ids].to(self.device)

    @torch.no_grad()
    def whole(self, reading: Reading, candidates: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each question, the log-likelihood of each of its candidates, end token included."""
        counts = [len(texts) for texts in candidates]
        asked = [n for n, count in enumerate(counts) for _ in range(count)]
        rows = self._answers([text for texts in candidates for text in texts])
        totals = torch.zeros(len(rows), device=self.device)
        for part in packed([ids[:-1] for ids in rows], self.device):
            low, high = asked[part.texts][0], asked[part.texts][-1] + 1
            whose = [n - low for n in asked[part.texts]]
            targets = torch.tensor([i for ids in rows[part.texts] for i in ids[1:]])
            logits = self._logits(self._decode(part, reading.states[low:high], whose))
            chances = logits.float().log_softmax(1)
            chosen = chances.gather(1, targets.to(self.device)[:, None])[:, 0]
            totals[part.texts].index_add_(0, part.owners, chosen)
        return list(totals.split(counts))

    def _answers(self, texts: Sequence[str]) -> list[list[int]]:
        start, end, room = self._shape["start"], self._shape["end"], len(self._decoder.positions)
        return [[start, *ids[: room - 1], end] for ids in self._split(texts, marks=False)]

    def _decode(self, answers: Packed, states: Sequence[Tensor], whose: Sequence[int]) -> Tensor:
        """(T, C). Answer n attends to `states[whose[n]]`."""
        owners = torch.tensor([n for n, state in enumerate(states) for _ in range(len(state))])
        asked = torch.tensor(list(whose), device=self.device)[answers.owners]
        context = self._decoder.context(torch.cat(list(states)), len(asked))
        context = context._replace(mask=asked[:, None] == owners.to(self.device))
        return self._norm(self._transform(self._decoder.read(answers, True, context)).float())
