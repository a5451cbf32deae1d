"""Which candidates to keep, and the weight of each one's logits, by their loss on val."""

import torch
from torch import Tensor

from pipeline.runs.answering import ABSENT

# As if so many questions had asked for equal weights: a small val cannot overturn that by luck.
EVENNESS = 3.0
LEAST_SHARE = 0.08
STEPS, RATE, DECAY = 40, 0.25, 0.95


def blend(logits: Tensor, scores: Tensor) -> list[float]:
    """From calibrated logits (candidates, questions, answers), shares that sum to 1. 0 drops one."""
    scores = scores * (logits.amin(0) > ABSENT / 20)
    if len(logits) == 1 or not (possible := scores.sum(1) > 0).any():
        return [1 / len(logits)] * len(logits)
    logits, targets = logits[:, possible], scores[possible] / scores[possible].sum(1, keepdim=True)
    # The last number scales the sum, so that the shares need not make up for its sharpness.
    raw = torch.zeros(len(logits) + 1, requires_grad=True)
    for step in range(STEPS):
        with torch.enable_grad():
            total = torch.tensordot(raw[:-1].softmax(0) * raw[-1].exp(), logits, 1)
            surprise = (total.logsumexp(1) - (total * targets).sum(1)).sum()
            (slope,) = torch.autograd.grad(surprise + EVENNESS * raw.square().mean(), raw)
        raw.data -= RATE * DECAY**step * slope.sign()
    shares = raw[:-1].detach().softmax(0)
    shares = shares * (shares >= min(LEAST_SHARE, float(shares.max())))
    return (shares / shares.sum()).tolist()
