"""From each family's names for a layer's tensors to the ones that `Transformer` reads."""

from typing import Any

import torch

from pipeline.encoders.pretrained.source import Config, Weights
from pipeline.errors import PipelineError
from pipeline.system.tensors import Tensors

# Our name, and the checkpoint's. Several are joined, so that one product gives them all.
Names = dict[str, list[str]]
_PRE_NORM: Names = {
    "attention_norm": ["layer_norm1"],
    "mlp_norm": ["layer_norm2"],
    "up": ["mlp.fc1"],
    "down": ["mlp.fc2"],
}
CLIP_LAYER = _PRE_NORM | {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.out_proj"],
}
BLIP_VISION_LAYER = _PRE_NORM | {"qkv": ["self_attn.qkv"], "out": ["self_attn.projection"]}
DINOV2_LAYER = _PRE_NORM | {
    "attention_norm": ["norm1"],
    "mlp_norm": ["norm2"],
    "qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "out": ["attention.output.dense"],
}
BERT_LAYER: Names = {
    "qkv": [f"attention.self.{part}" for part in ("query", "key", "value")],
    "out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "mlp_norm": ["output.LayerNorm"],
}
BLIP_TEXT_LAYER = BERT_LAYER | {
    "cross_query": ["crossattention.self.query"],
    "cross_kv": ["crossattention.self.key", "crossattention.self.value"],
    "cross_out": ["crossattention.output.dense"],
    "cross_norm": ["crossattention.output.LayerNorm"],
}

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def renamed(weights: Weights, names: Names) -> Tensors:
    """Each module's weight and bias. A missing bias is zero."""
    tensors = {}
    for ours, theirs in names.items():
        parts = [_module(weights, name) for name in theirs]
        for kind, values in zip(("weight", "bias"), zip(*parts, strict=True), strict=True):
            tensors[f"{ours}.{kind}"] = torch.cat(values) if len(values) > 1 else values[0]
    return tensors


def _module(weights: Weights, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    if f"{name}.gamma" in weights:  # the first BERTs' word for a norm's weight
        return weights[f"{name}.gamma"], weights[f"{name}.beta"]
    weight, bias = weights[f"{name}.weight"], f"{name}.bias"
    return weight, weights[bias] if bias in weights else weight.new_zeros(len(weight))


def layers(weights: Weights, names: Names, count: int) -> Tensors:
    return {
        f"{n}.{name}": tensor
        for n in range(count)
        for name, tensor in renamed(weights.under(f"{n}."), names).items()
    }


def bert(weights: Weights, names: Names, count: int) -> Tensors:
    return {
        "words": weights["embeddings.word_embeddings.weight"],
        "positions": weights["embeddings.position_embeddings.weight"],
        **renamed(weights, {"first_norm": ["embeddings.LayerNorm"]}),
        **layers(weights.under("encoder.layer."), names, count),
    }


def shape(settings: Any, source: str, post_norm: bool = False) -> Config:
    """What `Transformer` cannot tell from the tensors, from transformers' settings."""
    if settings.hidden_act not in ACTIVATIONS:
        raise PipelineError(
            f"'{source}' uses the activation '{settings.hidden_act}'. Choose a checkpoint with "
            f"one of: {', '.join(ACTIVATIONS)}."
        )
    return {
        "layers": int(settings.num_hidden_layers),
        "heads": int(settings.num_attention_heads),
        "activation": ACTIVATIONS[settings.hidden_act],
        "eps": float(settings.layer_norm_eps),
        "post_norm": post_norm,
    }
