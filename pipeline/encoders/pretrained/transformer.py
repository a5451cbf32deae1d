"""The one frozen transformer on which every family runs. Threads may share one.

B sequences, T tokens, C channels, H heads of D channels each, and S rows that are attended to.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.pretrained.int8 import CENTRED, LOW, Int8Linear
from pipeline.encoders.pretrained.linear import Linear, operands
from pipeline.encoders.pretrained.source import Config
from pipeline.encoders.pretrained.tokens import Packed
from pipeline.system.tensors import Tensors, under

MOST_UNFUSED = 1024  # keys; beyond it, the scores would take too much memory


class Parts(NamedTuple):
    """Builds layers from named tensors, for one device and precision."""

    weights: Tensors
    shape: Config
    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    def under(self, prefix: str) -> "Parts":
        return self._replace(weights=under(prefix, self.weights))

    def linear(self, name: str, activation: str = "none") -> Linear | Int8Linear:
        weight, bias = operands(self.weights, name)
        if self.int8 and self.device.type == "cpu":
            lopsided = name == "down" and self.shape["activation"] != "swiglu"
            return Int8Linear(weight, bias, self.dtype, activation, LOW if lopsided else CENTRED)
        return Linear(weight, bias, self.device, self.dtype, activation)

    def norm(self, name: str) -> Callable[[Tensor], Tensor]:
        """A layer norm, or nothing where the model has none of that name."""
        if f"{name}.weight" not in self.weights:
            return lambda x: x
        # Only a CPU takes float32 gains with half-precision values.
        exact = [tensor.to(self.device) for tensor in operands(self.weights, name)]
        own = exact if self.device.type == "cpu" else [t.to(self.dtype) for t in exact]
        eps = self.shape["eps"]  # so that the function does not keep all the weights alive

        def normalize(x: Tensor) -> Tensor:
            gain, bias = exact if x.dtype == torch.float32 else own
            return functional.layer_norm(x, gain.shape, gain, bias, eps)

        return normalize


class Context(NamedTuple):
    """What cross-attention looks at."""

    rows: Tensor  # (S, C)
    mask: Tensor | None = None  # (T, S)
    projected: Sequence[Tensor] | None = None  # each layer's keys and values, (1, S, 2C)


def _attend(parts: Sequence[Tensor], heads: int, mask: Tensor | None) -> Tensor:
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)  # (B, H, T, D)
    on_cpu = q.device.type == "cpu" and q.dtype == torch.bfloat16
    if on_cpu and mask is None and k.shape[2] <= MOST_UNFUSED:
        # A CPU's fused kernel is no faster in bfloat16 than in float32. Plain products are.
        y = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    else:
        y = functional.scaled_dot_product_attention(q, k, v, mask)
    return y.transpose(1, 2).flatten(2)


class CrossAttention:
    def __init__(self, parts: Parts) -> None:
        self._parts, self.heads = parts, parts.shape["heads"]
        self.query, self.out = parts.linear("cross_query"), parts.linear("cross_out")
        self.norm = parts.norm("cross_norm")

    @cached_property
    def project(self) -> Linear | Int8Linear:
        return self._parts.linear("cross_kv")

    @cached_property
    def _by_head(self) -> tuple[Tensor, Tensor, Tensor]:
        parts = self._parts
        weight, bias = (
            t.to(parts.device, parts.dtype) for t in operands(parts.weights, "cross_kv")
        )
        keys, values = weight.unflatten(0, (2, self.heads, -1))  # (H, D, C)
        return keys, values.mT.contiguous(), bias.view(2, self.heads, 1, -1)[1]

    def __call__(self, x: Tensor, context: Context, layer: int) -> Tensor:
        q = self.query(x)
        if context.projected is None:
            y = self._absorbed(q[0], context)[None]
        else:
            y = _attend([q, *context.projected[layer].chunk(2, -1)], self.heads, context.mask)
        return self.norm(self.out(y, x))

    def _absorbed(self, q: Tensor, context: Context) -> Tensor:
        """The same without keys or values: q·(Wx) = (qW)·x, and Σ a(Wx) = W Σ ax.

        The keys' bias adds the same to each of a query's scores, so softmax drops it.
        """
        keys, values, bias = self._by_head
        rows = context.rows.to(q.dtype)
        q = q.unflatten(-1, (self.heads, -1)).transpose(0, 1)  # (H, T, D)
        mask = None if context.mask is None else context.mask.repeat(self.heads, 1)
        mixed = functional.scaled_dot_product_attention(
            (q @ keys).flatten(0, 1)[None, None],
            rows[None, None],
            rows[None, None],
            mask,
            scale=q.shape[-1] ** -0.5,
        )
        y = torch.baddbmm(bias, mixed[0, 0].unflatten(0, (self.heads, -1)), values)
        return y.transpose(0, 1).flatten(1)


class Layer:
    def __init__(self, parts: Parts, first: bool) -> None:
        self.heads, self.post_norm = parts.shape["heads"], parts.shape["post_norm"]
        self.qkv, self.out = parts.linear("qkv"), parts.linear("out")
        if first:  # in 8 bits, SigLIP's first MLP alone makes as much error as all the rest
            parts = parts._replace(int8=False)
        self.up, self.down = parts.linear("up", parts.shape["activation"]), parts.linear("down")
        self.attention_norm, self.mlp_norm = parts.norm("attention_norm"), parts.norm("mlp_norm")

    def attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = self.qkv(x if self.post_norm else self.attention_norm(x))
        x = self.out(_attend(qkv.chunk(3, -1), self.heads, mask), x)
        return self.attention_norm(x) if self.post_norm else x

    def mlp(self, x: Tensor) -> Tensor:
        if self.post_norm:
            return self.mlp_norm(self.down(self.up(x), x))
        return self.down(self.up(self.mlp_norm(x)), x)


class Transformer:
    """The running sum keeps its input's precision, whatever that of the products."""

    def __init__(self, parts: Parts) -> None:
        each = [parts.under(f"{n}.") for n in range(parts.shape["layers"])]
        self.layers = [Layer(part, part is each[0]) for part in each]
        self.cross = [CrossAttention(part) for part in each if "cross_kv.weight" in part.weights]
        self.first_norm, self.last_norm = parts.norm("first_norm"), parts.norm("last_norm")

    def __call__(
        self, x: Tensor, mask: Tensor | None = None, context: Context | None = None
    ) -> Tensor:
        """(B, T, C) to the same. With a context, B is 1."""
        x = self.first_norm(x)
        for n, layer in enumerate(self.layers):
            x = layer.attention(x, mask)
            if context is not None:
                x = self.cross[n](x, context, n)
            x = layer.mlp(x)
        return self.last_norm(x)

    def context(self, rows: Tensor, queries: int) -> Context:
        """Keys and values are computed only if so many tokens will ask that it costs less."""
        if queries * self.cross[0].heads <= rows.shape[1]:
            return Context(rows)
        return Context(rows, None, [layer.project(rows[None]) for layer in self.cross])


class TextTransformer(Transformer):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.words = parts.weights["words"].to(parts.device)
        self.positions = parts.weights["positions"].to(parts.device)

    def read(self, texts: Packed, causal: bool = False, context: Context | None = None) -> Tensor:
        """(T, C) float32."""
        x = self.words[texts.ids].float() + self.positions[texts.places]
        return self(x[None], texts.mask(causal), context)[0]
