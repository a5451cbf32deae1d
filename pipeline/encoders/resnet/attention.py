"""Self-attention inside a residual block, and its modulation by the question.

Delbrouck, Maiorca, Hubens and Dupont, "Modulated Self-attention Convolutional Network for VQA".
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

# Up to here the K×K scores are smaller than the maps around them, and plain products are faster.
PLAIN_LOCATIONS = 256


@dataclass(frozen=True)
class Condition:
    """The questions that modulate a batch of maps."""

    state: Tensor  # h_T: (B, 1024)
    owner: Tensor | None  # (B,) each question's map, until the maps have become one per question

    def spread(self, per_image: Tensor) -> Tensor:
        return per_image if self.owner is None else per_image.index_select(0, self.owner)


class SelfAttention(nn.Module):
    """Equations 1-6. `modulation` is none, gamma or beta."""

    def __init__(
        self,
        channels: int,
        modulation: str = "none",
        question_units: int = 1024,
        sigmoid: bool = False,
        zero: bool = False,
    ) -> None:
        super().__init__()
        self.modulation, self.sigmoid = modulation, sigmoid
        narrow = channels if modulation == "beta" else channels // 8
        self.W_f = nn.Linear(channels, narrow, bias=False)
        self.W_g = nn.Linear(channels, narrow, bias=False)
        self.W_k = nn.Linear(channels, channels, bias=False)
        if modulation == "gamma":
            self.W_h = nn.Linear(question_units, 1, bias=False)
            if zero:
                nn.init.zeros_(self.W_h.weight)
        else:
            self.gamma = nn.Parameter(torch.zeros(()))
        if modulation == "beta":
            self.W_q = nn.Linear(channels, channels, bias=False)
            self.W_p = nn.Linear(question_units, channels)

    def forward(self, x: Tensor, condition: Condition | None = None) -> Tensor:
        """(I, K, C) to (I, K, C), or to (B, K, C) when modulated."""
        o = _attend(self.W_g(x), self.W_f(x), self.W_k(x))  # equations 1 and 2
        if condition is None:
            return torch.addcmul(x, self.gamma.to(o.dtype), o)  # equation 3
        x, o = condition.spread(x), condition.spread(o)
        if self.modulation == "gamma":
            scale = self.gamma_for(condition.state)[:, None]  # (B, 1, 1)
        else:
            # q(x)ᵀp(h) = xᵀ(W_qᵀ p(h)), so W_q is applied once a question, not once a location.
            s = x @ (self.W_p(condition.state) @ self.W_q.weight)[..., None]  # (B, K, 1)
            scale = self.gamma * s.float().softmax(1)  # equation 6
        return torch.addcmul(x, scale.to(o.dtype), o)  # equation 5

    def gamma_for(self, state: Tensor) -> Tensor:
        """Equation 4: (B, 1)."""
        gamma = self.W_h(state)
        return gamma.sigmoid() if self.sigmoid else gamma


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.shape[1] <= PLAIN_LOCATIONS:
        return (query @ key.mT).softmax(-1).to(value.dtype) @ value
    # The kernels that avoid the K×K matrix need keys as wide as values; zeros change no score.
    padding = (0, value.shape[-1] - key.shape[-1])
    query, key = functional.pad(query, padding), functional.pad(key, padding)
    heads = (query[:, None], key[:, None], value[:, None])
    return functional.scaled_dot_product_attention(*heads, scale=1.0)[:, 0]
