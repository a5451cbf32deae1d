"""BLIP's question encoder and answer decoder, as transformers builds them, on stored features.

A picture's questions are laid end to end, so that no work goes on padding, and share the picture.
Each attends on its own, so its result is the same whatever is asked beside it. T tokens in all,
S rows that are attended to, and H heads of D channels.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import normalize

from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.libraries.transformers.adapter import ANSWERING, Transformers
from pipeline.encoders.tokens import TOKENIZER, Splitter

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


class Texts(NamedTuple):
    """It goes through transformers' layers in place of their attention masks."""

    lengths: list[int]  # of each text's tokens
    seen: list[int] | None = None  # of the rows that each text attends to; None if all see all


class Attention(nn.Module):
    """Takes the place of transformers' own, and runs its layers."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = own.query, own.key, own.value
        self.heads = own.num_attention_heads

    def forward(
        self,
        x: Tensor,
        attention_mask: Texts,
        encoder_hidden_states: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        rows, (lengths, seen) = (
            x if encoder_hidden_states is None else encoder_hidden_states,
            attention_mask,
        )
        if seen is not None and max(seen) == 1 and rows is x:  # the decoder's first token
            return self.value(rows), None
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (1, H, T or S, D)
            for part in (self.query(x), self.key(rows), self.value(rows))
        )
        parts = [(q, k, v)]
        if seen is not None:
            parts = list(zip(q.split(lengths, 2), k.split(seen, 2), v.split(seen, 2), strict=True))
        attended = [functional.scaled_dot_product_attention(*part) for part in parts]
        return torch.cat(attended, 2).transpose(1, 2).flatten(2), None


class Blip:
    """Results are on the device. Threads may share one."""

    def __init__(self, adapter: Transformers, device: torch.device, precision: str | None) -> None:
        model, self.device = adapter.text_side(ANSWERING), device
        self._settings, self._split = model.config.text_config, Splitter(adapter.text[TOKENIZER])
        self._encoder, self._decoder = model.text_encoder, model.text_decoder.bert
        self._head = model.text_decoder.cls.predictions
        self._rows, self._biases = (
            self._head.decoder.weight.detach(),
            self._head.decoder.bias.detach(),
        )
        self.units = self._rows.shape[1]
        for layer in (*self._encoder.encoder.layer, *self._decoder.encoder.layer):
            for part in (layer.attention, layer.crossattention):
                part.self = Attention(part.self)
        picture = torch.zeros(2, model.config.vision_config.hidden_size)
        parts = nn.ModuleList([self._encoder, self._decoder, self._head])
        self._answer = Accelerated(
            parts,
            partial(_first_step, parts, self._settings.bos_token_id),
            (picture, [[0, 0]]),
            device,
            precision,
        )

    def read(self, features: Tensor, questions: Sequence[str]) -> Reading:
        """`features` are one picture's, (K, C). Give all its questions at once: they share work."""
        rows = [ids or [self._settings.sep_token_id] for ids in self._split(questions)]
        # BLIP's vocabulary ends with [DEC] and [ENC]. It was trained with [ENC] in place of [CLS],
        # which transformers' tokenizer leaves there.
        if (first := self._settings.bos_token_id + 1) == len(self._rows) - 1:
            rows = [[first, *ids[1:]] for ids in rows]
        # In bfloat16, a product of one row is rounded in another way than those of several.
        filler = [rows[0][:1]] * (len(rows) == 1)
        found = self._answer(features.to(self.device), rows + filler)
        question, answer, logits = (part[: len(rows)] for part in found)
        likeliest = logits.topk(min(LIKELIEST, logits.shape[1]))
        meaning = likeliest.values.softmax(1)[:, None] @ self._directions(likeliest.indices)
        return Reading(question, answer, logits.logsumexp(1), normalize(meaning[:, 0]))

    def first_tokens(self, answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The output layer's (A, C) rows and (A,) biases for each answer's first token."""
        ids = [tokens[0] for tokens in self._tokens(answers)]
        return self._rows[ids].to(self.device), self._biases[ids].to(self.device)

    def meanings(self, answers: Sequence[str]) -> Tensor:
        """(A, C), of unit length. In the output layer, "sofa" is near "couch"."""
        each = [self._directions(torch.tensor(ids)).mean(0) for ids in self._tokens(answers)]
        return normalize(torch.stack(each))

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids or [self._settings.sep_token_id] for ids in self._split(texts, marks=False)]

    @cached_property
    def _centre(self) -> Tensor:
        return self._rows[:: max(1, len(self._rows) // 4096)].mean(0)

    def _directions(self, ids: Tensor) -> Tensor:
        return normalize(self._rows[ids.cpu()] - self._centre, dim=-1).to(self.device)


def _first_step(
    parts: Any, start: int, picture: Tensor, questions: list[list[int]]
) -> tuple[Tensor, ...]:
    """Each question's first state, the decoder's state for it, and the logits of the next token."""
    encoder, decoder, head = parts
    lengths, ones = [len(ids) for ids in questions], [1] * len(questions)
    states = _states(encoder, questions, picture[None], Texts(lengths))
    said = _states(decoder, [[start]] * len(questions), states, Texts(ones, lengths))
    answer, firsts = head.transform(said[0].float()), [each[0] for each in states[0].split(lengths)]
    return torch.stack(firsts), answer.float(), head.decoder(answer).float()


def _states(model: Any, texts: list[list[int]], context: Tensor, across: Texts) -> Tensor:
    """(1, T, C). The layers are called one by one, since the model would build masks for them."""
    pairs = [(token, place) for ids in texts for place, token in enumerate(ids)]
    ids, places = torch.tensor([pairs], device=context.device).unbind(2)
    x, within = model.embeddings(ids, places), Texts(across.lengths, across.lengths)
    for layer in model.encoder.layer:
        x = layer(x, context, attention_mask=within, encoder_attention_mask=across)
    return x
