"""Attention in the forms that a CPU computes fastest."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.encoders.accelerate.linear import linear_layer

MOST_UNFUSED = 1024  # keys; beyond it, the scores would take too much memory


class PlainAttention(TorchFunctionMode):
    """A CPU's fused attention is no faster in bfloat16 than in float32. Plain products are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    switches = [*rest, *(option for name, option in options.items() if name != "scale")]
    if key.shape[-2] > MOST_UNFUSED or any(isinstance(s, Tensor) or s for s in switches):
        return functional.scaled_dot_product_attention(query, key, value, *rest, **options)
    if key.shape[-2] == query.shape[-2] == 1:  # thousands of tiny products would take long
        return value
    scale = options.get("scale") or query.shape[-1] ** -0.5
    return ((query * scale) @ key.mT).softmax(-1) @ value


class OpenedAttention(nn.Module):
    """torch's MultiheadAttention, batch first and unmasked, with layers that can be sped up."""

    def __init__(self, own: nn.MultiheadAttention) -> None:
        super().__init__()
        weights = [*own.in_proj_weight.chunk(3), own.out_proj.weight]
        biases = [*own.in_proj_bias.chunk(3), own.out_proj.bias]
        self.query, self.key, self.value, self.out = map(linear_layer, weights, biases)
        self.heads = own.num_heads

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **_: None) -> tuple[Tensor, None]:
        y = self.value(value)
        if key.shape[1] > 1 or query.shape[1] > 1:  # attention to one row gives that row's value
            parts = (self.query(query), self.key(key), y)
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
            y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.out(y), None
