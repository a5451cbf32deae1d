"""`gated_scores` as two Triton kernels, which keep the (B, K, 2H) values in registers."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.system.console import say

LOCATIONS, UNITS = 32, 64  # of one tile


@triton.jit
def _activations(value, gate, question, H: tl.constexpr):  # type: ignore[no-untyped-def]
    """tanh and σ of an image's tile plus a question's row, which `question` points at."""
    value += tl.load(question).to(tl.float32)[None, :]
    gate += tl.load(question + H).to(tl.float32)[None, :]
    return 2 * tl.sigmoid(2 * value) - 1, tl.sigmoid(gate)


@triton.jit
def _tile(image, real, H: tl.constexpr):  # type: ignore[no-untyped-def]
    value = tl.load(image, real[:, None], 0.0).to(tl.float32)
    return value, tl.load(image + H, real[:, None], 0.0).to(tl.float32)


@triton.jit
def _forward(  # type: ignore[no-untyped-def]
    image, question, w, owner, scores, K, H: tl.constexpr, TK: tl.constexpr, TH: tl.constexpr
):
    b, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * TK + tl.arange(0, TK)
    rows = image + (tl.load(owner + b) * K + k)[:, None] * (2 * H)
    total = tl.zeros((TK, TH), tl.float32)
    for start in range(0, H, TH):
        h = start + tl.arange(0, TH)
        value, gate = _tile(rows + h[None, :], k < K, H)
        tanh, sigmoid = _activations(value, gate, question + b * 2 * H + h, H)
        total += tanh * sigmoid * tl.load(w + h)[None, :]
    tl.store(scores + b * K + k, tl.sum(total, 1), k < K)


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    image, question, w, edges, grad, d_image, d_question, d_w, K,
    H: tl.constexpr, TK: tl.constexpr, TH: tl.constexpr,
):  # fmt: skip
    """One tile of one image, through all its questions. Sums over tiles are left to the caller."""
    i, tile, tiles = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    k, h = tile * TK + tl.arange(0, TK), tl.program_id(2) * TH + tl.arange(0, TH)
    at = (i * K + k)[:, None] * (2 * H) + h[None, :]
    value, gate = _tile(image + at, k < K, H)
    weight = tl.load(w + h)[None, :]
    all_value, all_gate = tl.zeros((TK, TH), tl.float32), tl.zeros((TK, TH), tl.float32)
    all_w = tl.zeros((TK, TH), tl.float32)
    for b in range(tl.load(edges + i), tl.load(edges + i + 1)):
        tanh, sigmoid = _activations(value, gate, question + b * 2 * H + h, H)
        weighted = tl.load(grad + b * K + k, k < K, 0.0)[:, None] * sigmoid
        d_value = weighted * weight * (1 - tanh * tanh)
        d_gate = weighted * weight * tanh * (1 - sigmoid)
        row = d_question + (b * tiles + tile) * (2 * H) + h
        tl.store(row, tl.sum(d_value, 0))
        tl.store(row + H, tl.sum(d_gate, 0))
        all_value += d_value
        all_gate += d_gate
        all_w += weighted * tanh
    tl.store(d_image + at, all_value, (k < K)[:, None])
    tl.store(d_image + at + H, all_gate, (k < K)[:, None])
    tl.store(d_w + (i * tiles + tile) * H + h, tl.sum(all_w, 0))


class InRegisters(torch.autograd.Function):
    """Takes contiguous tensors, with H a multiple of UNITS."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, question: Tensor, w: Tensor, owner: Tensor) -> Tensor:
        ctx.save_for_backward(image, question, w, owner)
        K = image.shape[1]
        scores = w.new_empty(len(question), K)
        grid = (len(question), triton.cdiv(K, LOCATIONS))
        with torch.cuda.device_of(image):
            _forward[grid](image, question, w, owner, scores, K, len(w), LOCATIONS, UNITS)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        image, question, w, owner = ctx.saved_tensors
        (images, K, _), H = image.shape, len(w)
        tiles = triton.cdiv(K, LOCATIONS)
        edges = torch.searchsorted(owner, torch.arange(images + 1, device=owner.device))
        d_image, d_w = torch.empty_like(image), w.new_empty(images * tiles, H)
        d_question = w.new_empty(len(question), tiles, 2 * H)
        tensors = (image, question, w, edges, grad.contiguous(), d_image, d_question, d_w)
        _backward[images, tiles, H // UNITS](*tensors, K, H, LOCATIONS, UNITS)
        return d_image, d_question.sum(1), d_w.sum(0), None


@cache
def works() -> bool:
    """Triton builds its launchers with a C compiler and Python's headers, which may be missing."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # each thing that can be missing raises another kind
        say(f"Triton cannot run here ({error}), so attention takes a slower way.")
        return False
    return True
