"""The relation model: equations 1-15 here, and 16-18 in top_down.py.

Liu, Liu, Fang and Lu, "Language and Visual Relations Encoding for Visual Question Answering".
tests/support/reference.py has the same equations one question at a time, as the paper has them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.grouping import Words
from pipeline.models.top_down import Related, TopDownModel
from pipeline.questions.tokens import MAX_WORDS

# A score that gets no weight. Unlike -inf, it gives no NaN in a filler question with no words.
ABSENT = -1e30


class RelationModel(TopDownModel):
    reads = (
        *TopDownModel.reads,
        *("scales", "word_positions", "masked_attention", "fusion_gate", "attentive_pooling"),
        *("visual_relations", "top_k"),
    )

    def question_encoder(self) -> tuple[nn.Module, int]:
        s = self.settings
        switches = (s.word_positions, s.masked_attention, s.fusion_gate, s.attentive_pooling)
        encoder = LanguageRelations(self.shape.word_units, s.scales, *switches)
        return encoder, encoder.units

    def relation_encoder(self, channels: int) -> nn.Module | None:
        s = self.settings
        return VisualRelations(channels, s.top_k) if s.visual_relations else None


class PerBranch(nn.Module):
    """One matrix for each of R branches, applied as one product: (R, T, in) to (R, T, out)."""

    def __init__(self, branches: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(branches, inputs, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x.expand(len(self.weight), -1, -1), self.weight)


class LanguageRelations(nn.Module):
    """Equations 1-11, for all branches at once and for real words only."""

    reach: Tensor

    def __init__(
        self,
        d: int,
        scales: Sequence[int | str],
        positions: bool,
        masked_attention: bool,
        fusion_gate: bool,
        attentive_pooling: bool,
    ) -> None:
        super().__init__()
        R = self.branches = max(1, len(scales))
        self.units, self.positions = R * d, positions
        self.masked_attention = masked_attention and bool(scales)
        self.fusion_gate = fusion_gate and self.masked_attention
        self.attentive_pooling = attentive_pooling and bool(scales)
        reach = [MAX_WORDS if scale == "all" else (int(scale) - 1) // 2 for scale in scales]
        self.register_buffer("reach", torch.tensor(reach), persistent=False)
        if self.masked_attention:
            self.U_p = nn.Linear(d + positions, R * (d // 2), bias=False)
            self.V_p = nn.Linear(d + positions, R * (d // 2), bias=False)
            self.W_p = PerBranch(R, d // 2, 1)
        if self.fusion_gate:
            self.W_f, self.U_f = PerBranch(R, d, d), PerBranch(R, d, d)
        if self.attentive_pooling:
            self.U_s, self.W_s = PerBranch(R, d, d // 2), PerBranch(R, d // 2, 1)

    def forward(self, w: Tensor, words: Words) -> tuple[Tensor, Tensor | None]:
        """From word vectors (T, d), return q (B, R·d) and each word's weight (B, R, N)."""
        questions = words.questions
        w_f = w.expand(self.branches, -1, -1)  # (R, T, d)
        if self.masked_attention:
            w_f = self._attend(w, words)
        if self.fusion_gate:
            g = (self.W_f(w_f) + self.U_f(w)).sigmoid()  # equation 7
            w_f = torch.lerp(w.to(g.dtype), w_f, g)  # equation 8
        if self.attentive_pooling:
            h = self.W_s(self.U_s(w_f).relu())[..., 0].T  # equation 9: (T, R)
        else:
            h = w.new_zeros(w.shape[0], self.branches)  # equal weights: the mean
        a = questions.pad(h.to(self._exact(h)), ABSENT).softmax(1)  # equation 10: (B, N, R)
        weighted = questions.unpad(a)[..., None] * w_f.transpose(0, 1)  # (T, R, d)
        q = weighted.new_zeros(len(a), self.units).index_add(
            0, questions.owner, weighted.flatten(1)
        )
        return q, a.mT  # equation 11

    def _attend(self, w: Tensor, words: Words) -> Tensor:
        questions, pairs, R = words.questions, words.pairs, self.branches
        i = questions.position
        w_p = torch.cat([w, (i[:, None] + 1).to(w.dtype)], 1) if self.positions else w  # eq. 1
        first_word = torch.arange(w.shape[0], device=w.device) - i
        j = pairs.spread(first_word) + pairs.position
        hidden = (pairs.spread(self.U_p(w_p)) + self.V_p(w_p).index_select(0, j)).relu_()
        s = hidden @ torch.block_diag(*self.W_p.weight)  # equation 3: (pairs, R)
        distance = (pairs.spread(i) - pairs.position).abs()
        s = s.to(self._exact(s)).masked_fill(distance[:, None] > self.reach, -torch.inf)  # eq. 2
        alpha = pairs.pad(s, ABSENT).softmax(1).mT  # equation 5: (T, R, N)
        w_c = questions.pad(alpha).flatten(1, 2) @ questions.pad(w)  # equation 6: (B, N·R, d)
        return questions.unpad(w_c.unflatten(1, (-1, R))).transpose(0, 1)

    @staticmethod
    def _exact(x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, torch.float32)


class VisualRelations(nn.Module):
    """Equations 12-15, once an image."""

    def __init__(self, channels: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.W_r = nn.Linear(channels, max(1, channels // 8), bias=False)
        self.U_r = nn.Linear(channels, max(1, channels // 8), bias=False)
        self.W_v = nn.Linear(channels, channels, bias=False)
        self.scale = nn.Parameter(torch.zeros(()))  # λ

    def forward(self, v: Tensor, mask: Tensor | None) -> Related:
        r = self.W_r(v) @ self.U_r(v).mT  # equation 12: (I, K, K)
        if mask is not None:
            r = r.masked_fill(~mask[:, None], -torch.inf)
        if self.k < r.shape[-1]:
            r = r.masked_fill(_beyond_top(r.detach(), self.k), -torch.inf)
        return Related(r.softmax(-1), self.scale * self.W_v.weight)  # equation 13


def _beyond_top(r: Tensor, k: int) -> Tensor:
    """Scores below the k-th of their row. Ties with it stay, so no order of locations matters."""
    if r.device.type != "cpu" or torch.compiler.is_exporting():
        return r < r.topk(k, sorted=False).values.amin(-1, keepdim=True)
    values = r.to(torch.promote_types(r.dtype, torch.float32)).numpy()
    # NumPy's vectorised selection is five times faster than torch.topk here.
    return torch.from_numpy(values < np.partition(values, -k, -1)[..., -k, None])
