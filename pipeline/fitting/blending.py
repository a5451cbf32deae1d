"""Which candidates to keep, and the weight of each one's logits, by their loss on val."""

import torch
from torch import Tensor

from pipeline.models.ensemble import ABSENT

# As if so many questions had asked for equal weights: a small val cannot overturn that by luck.
EVENNESS = 3.0
LEAST_SHARE = 0.05
STEPS, RATE, DECAY = 40, 0.25, 0.95
FAR_WORSE = 1.5, 0.1  # a loss above the best one's times the first, plus the second


def blend(logits: Tensor, scores: Tensor, alone: Tensor | None = None) -> tuple[list[float], float]:
    """From calibrated logits (candidates, questions, answers): shares of 1, and an overlap.

    Models on different encoders see different things, but each also counts what the question
    `alone` suggests. So their mean is pushed away from that: mean + overlap·(mean - alone).
    """
    scores = scores * (logits.amin(0) > ABSENT / 20)
    if len(logits) == 1 or not (possible := scores.sum(1) > 0).any():
        return [1 / len(logits)] * len(logits), 0.0
    logits, targets = logits[:, possible], scores[possible] / scores[possible].sum(1, keepdim=True)
    alone = None if alone is None else alone[possible]

    def cross_entropy(total: Tensor) -> Tensor:
        return total.logsumexp(1) - (total * targets).sum(1)

    losses = torch.stack([cross_entropy(each).mean() for each in logits])
    barred = torch.where(losses > FAR_WORSE[0] * losses.min() + FAR_WORSE[1], -torch.inf, 0)
    # After the shares: the overlap, and a scale, so that they need not make up for sharpness.
    raw = torch.zeros(len(logits) + 2, requires_grad=True)
    for step in range(STEPS):
        with torch.enable_grad():
            total = torch.tensordot((raw[:-2] + barred).softmax(0), logits, 1)
            total = total if alone is None else total + raw[-2] * (total - alone)
            cost = cross_entropy(total * raw[-1].exp()).sum() + EVENNESS * raw.square().mean()
            (slope,) = torch.autograd.grad(cost, raw)
        raw.data -= RATE * DECAY**step * slope.sign()
        raw.data[-2].clamp_(0, 1)
    shares, overlap = (raw.data[:-2] + barred).softmax(0), float(raw.data[-2])
    shares = shares * (shares >= min(LEAST_SHARE, float(shares.max())))
    return (shares / shares.sum()).tolist(), overlap * (overlap >= LEAST_SHARE)
