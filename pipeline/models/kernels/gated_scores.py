"""Equation 16's inner loop: a gated tanh and a dot product for each question and location.

Written plainly it makes several (B, K, 2H) tensors, and moving them costs more than all the
model's matrix products. On a CPU, this version takes a few questions of one image at a time, in
scratch space that stays in the cache, and recomputes them for the backward pass.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pipeline.models.grouping import Grouping

SCRATCH_VALUES = 1 << 20
sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input  # (g, s) -> g · s · (1 - s)


def gated_scores(image: Tensor, question: Tensor, w: Tensor, images: Grouping) -> Tensor:
    """w · (tanh(value) ⊙ σ(gate)) as (B, K), where [value; gate] = image + question.

    `image` is (I, K, 2H), `question` is (B, 2H) and `w` is (H,).
    """
    plain = torch.compiler.is_exporting()  # a graph for ONNX can hold neither kernel
    if image.device.type == "cpu" and not plain:
        with torch.autocast("cpu", enabled=False):
            return _InCache.apply(image, question.to(w.dtype), w, images.counts().tolist())
    if w.dtype == torch.float32 and not plain and find_spec("triton"):
        from pipeline.models.kernels import gated_scores_gpu as gpu

        if gpu.works():
            return gpu.InRegisters.apply(image, question, w, images.owner)
    value, gate = (images.spread(image) + question[:, None]).chunk(2, -1)
    return (value.tanh() * gate.sigmoid() * w.to(value.dtype)).sum(-1, dtype=w.dtype)


def _sigmoids(
    image: Tensor, question: Tensor, counts: list[int]
) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield an image, some of its questions, and [σ(2·value); σ(gate)] for them: (G, K, 2H).

    tanh(x) = 2σ(2x) - 1, and PyTorch's sigmoid is several times faster than its tanh.
    """
    _, K, units = image.shape
    most = max(1, SCRATCH_VALUES // (K * units))
    double = question.new_ones(units)
    double[: units // 2] = 2
    question = (question * double)[:, None]
    row, scratch = (
        question.new_empty(K, units),
        question.new_empty(min(most, max(counts)), K, units),
    )
    end = 0
    for index, count in enumerate(counts):
        row.copy_(image[index]).mul_(double)
        start, end = end, end + count
        for first in range(start, end, most):
            some = slice(first, min(first + most, end))
            yield (
                index,
                some,
                torch.add(row, question[some], out=scratch[: some.stop - first]).sigmoid_(),
            )


class _InCache(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, question: Tensor, w: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(image, question, w)
        ctx.counts = counts
        scores = w.new_empty(len(question), image.shape[1])
        # tanh(value)·σ(gate) = 2·σ(2·value)·σ(gate) - σ(gate)
        weights = torch.cat([2 * w, -w])
        for _, some, s in _sigmoids(image, question, counts):
            s[..., : len(w)].mul_(s[..., len(w) :])
            torch.mv(s.flatten(0, 1), weights, out=scores[some].view(-1))
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        image, question, w = ctx.saved_tensors
        H = len(w)
        d_image, d_question, d_w = torch.empty_like(image), torch.empty_like(question), 0 * w
        chain = torch.cat([4 * w, 2 * w])
        d_image[[index for index, count in enumerate(ctx.counts) if not count]] = 0
        total, previous = question.new_zeros(image.shape[1:]), 0
        with torch.autocast("cpu", enabled=False):
            for index, some, s in _sigmoids(image, question, ctx.counts):
                if index != previous:
                    d_image[previous] = total.mul_(chain)
                    total, previous = total.zero_(), index
                g, value, gate = grad[some, :, None], s[..., :H], s[..., H:]
                weighted = gate * g
                half_tanh = value - 0.5
                sigmoid_backward(weighted, value, grad_input=value)
                weighted.mul_(half_tanh)
                d_w += weighted.sum((0, 1))
                torch.addcmul(weighted, weighted, gate, value=-1, out=gate)
                torch.sum(s, 1, out=d_question[some])
                for one in s:
                    total += one
            d_image[previous] = total.mul_(chain)
        return d_image, d_question * chain, 2 * d_w, None
