"""Release 0.3.0's own layout of SigLIP, CLIP, DINOv2, BLIP and BERT, as transformers names it.

Its stores, runs and packs are never rewritten: they keep their tensors, and so their hashes. The
tensors are renamed in memory, each time that a network is built.
"""

import torch
from torch import Tensor

from pipeline.encoders.checkpoint import Config
from pipeline.encoders.defaults import BLIP, CLIP, DINOV2, NAMED, SIGLIP
from pipeline.encoders.interface import Adapter
from pipeline.encoders.libraries.transformers.adapter import Transformers
from pipeline.encoders.spec import Extraction
from pipeline.encoders.tokens import TOKENIZER
from pipeline.system.tensors import Tensors, prefixed, under

# The old name of a layer's part, and transformers'. Several were joined along their outputs.
Names = dict[str, list[str]]
QKV = ("query", "key", "value")
MLP: Names = {"up": ["mlp.fc1"], "down": ["mlp.fc2"]}
CLIP_LAYER = MLP | {
    "attention_norm": ["layer_norm1"],
    "mlp_norm": ["layer_norm2"],
    "qkv": [f"self_attn.{part}_proj" for part in "qkv"],
    "out": ["self_attn.out_proj"],
}
BLIP_LAYER = CLIP_LAYER | {"qkv": ["self_attn.qkv"], "out": ["self_attn.projection"]}
DINOV2_LAYER = MLP | {
    "attention_norm": ["norm1"],
    "mlp_norm": ["norm2"],
    "qkv": [f"attention.attention.{part}" for part in QKV],
    "out": ["attention.output.dense"],
}
SWIGLU: Names = {"up": ["mlp.weights_in"], "down": ["mlp.weights_out"]}
BERT_LAYER: Names = {
    "qkv": [f"attention.self.{part}" for part in QKV],
    "out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "mlp_norm": ["output.LayerNorm"],
    "cross_query": ["crossattention.self.query"],
    "cross_kv": ["crossattention.self.key", "crossattention.self.value"],
    "cross_out": ["crossattention.output.dense"],
    "cross_norm": ["crossattention.output.LayerNorm"],
}
ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "swiglu": "silu"}


def is_released(spec: Extraction) -> bool:
    return spec.family in NAMED


def checkpoint(spec: Extraction, vision: Tensors, text: Tensors) -> Transformers:
    old, family = spec.config, spec.family
    seeing = _settings(old["vision"], vision) | {
        "image_size": spec.size,
        "patch_size": old["patch"],
    }
    config = {"bgr": False, "answers": family == BLIP}
    if family == DINOV2:
        model, vision = _dinov2(old["vision"], seeing, vision)
        return Transformers(config | {"model": model}, spec.size, vision)
    model = {"model_type": family.removesuffix("-vqa"), "vision_config": seeing}
    vision = _image_tower(family, old["patch"], vision)
    if text:
        encoder = under("encoder.", text)
        reading = _settings(old["text"], encoder) | _tables(encoder)
        if family == BLIP:
            # `first` was the token after `start`, where those two end the vocabulary.
            reading |= {"bos_token_id": old["text"]["start"], "sep_token_id": old["text"]["end"]}
            reading |= {"tie_word_embeddings": "head.words.weight" not in text}
            model |= {"tie_word_embeddings": reading["tie_word_embeddings"]}
            renamed = _blip(text)
        else:
            units, head = len(text["head.out.bias"]), under("head.", text)
            renamed = _text_tower(
                encoder, "text_model.head" if family == SIGLIP else "text_projection"
            )
            if family == SIGLIP:
                reading, vision = reading | {"projection_size": units}, vision | _siglip_head(head)
            else:  # 2 means the vocabulary's last token
                reading |= {"eos_token_id": 2 if old["text"]["end"] is None else old["text"]["end"]}
                model |= {"projection_dim": units}
                vision |= _renamed(head, {"norm": ["post_layernorm"]})
                renamed["visual_projection.weight"] = head["out.weight"]
        model, text = model | {"text_config": reading}, renamed | {TOKENIZER: text[TOKENIZER]}
        config |= {"pad": old["text"].get("pad", 0)}
    return Transformers(config | {"model": model}, spec.size, vision, text)


def sentence_encoder(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Whatever the checkpoint said, that release took the mean of the tokens."""
    if "pooling" in config:
        return config, tensors
    if "shape" in config:
        model = _settings(config["shape"], tensors) | _tables(tensors)
        # The first segment's vector was added to the positions.
        segments = {"embeddings.token_type_embeddings.weight": torch.zeros(2, config["units"])}
        config = {"transformers": model | {"model_type": "bert"}}
        tensors = _bert(tensors) | segments | {TOKENIZER: tensors[TOKENIZER]}
    return config | {"pooling": ["mean"], "dense": [], "prompt": "", "skipped": 0}, tensors


def same_checkpoint(
    old: Extraction, tensors: tuple[Tensors, Tensors], new: Extraction, read: Adapter
) -> bool:
    """Whether a released store was made from the checkpoint that has just been read.

    Positions and heads were changed on their way in, so the layers decide.
    """
    pixels = [torch.tensor([*spec.mean, *spec.spread]) for spec in (old, new)]
    alike = ("backbone", "size", "resampling", "channels", "grid", "extra")
    if any(getattr(old, key) != getattr(new, key) for key in alike) or not pixels[0].allclose(
        pixels[1], atol=1e-4
    ):
        return False
    kept = checkpoint(old, *tensors)
    has, given = (one.image_tower().module.state_dict() | one.text for one in (kept, read))
    layers = [
        name for name in given if "encoder.layer" in name and (kept.text or name not in read.text)
    ]
    return all(name in has and torch.equal(has[name].half(), given[name].half()) for name in layers)


def _settings(shape: Config, tensors: Tensors) -> Config:
    width, inner = tensors["0.down.weight"].shape
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": shape["layers"],
        "num_attention_heads": shape["heads"],
        "hidden_act": ACTIVATIONS.get(shape["activation"], shape["activation"]),
        "layer_norm_eps": shape["eps"],
    }


def _tables(tensors: Tensors) -> Config:
    return {
        "vocab_size": len(tensors["words"]),
        "max_position_embeddings": len(tensors["positions"]),
    }


def _renamed(tensors: Tensors, names: Names) -> Tensors:
    return {
        f"{new}.{kind}": part
        for old, news in names.items()
        for kind in ("weight", "bias")
        if f"{old}.{kind}" in tensors
        for new, part in zip(news, tensors[f"{old}.{kind}"].chunk(len(news)), strict=True)
    }


def _layers(tensors: Tensors, names: Names, prefix: str) -> Tensors:
    numbers = {name.partition(".")[0] for name in tensors if name[0].isdigit()}
    each = {
        f"{n}.{old}": [f"{prefix}{n}.{new}" for new in names[old]] for n in numbers for old in names
    }
    return _renamed(tensors, each)


def _patches(tensors: Tensors, patch: int, name: str) -> Tensors:
    weight = tensors["patches.weight"].unflatten(1, (patch, patch, 3)).permute(0, 3, 1, 2)
    return {f"{name}.weight": weight.contiguous(), f"{name}.bias": tensors["patches.bias"]}


def _positions(tensors: Tensors) -> Tensor:
    """They had been resized, and the class token's added to that token."""
    table = tensors["positions"]
    return torch.cat([torch.zeros_like(table[:1]), table]) if "extra" in tensors else table


def _image_tower(family: str, patch: int, old: Tensors) -> Tensors:
    new = _layers(old, BLIP_LAYER if family == BLIP else CLIP_LAYER, "encoder.layers.")
    new |= _renamed(old, {"first_norm": ["pre_layrnorm"], "last_norm": ["post_layernorm"]})
    new |= _patches(old, patch, "embeddings.patch_embedding")
    if family == BLIP:
        tables = {
            "class_embedding": old["extra"][None],
            "position_embedding": _positions(old)[None],
        }
        return new | prefixed("embeddings.", tables)
    if family == CLIP:  # its last norm was kept with the text side, and the features precede it
        new |= _renamed(old, {"first_norm": ["post_layernorm"]})
        new["embeddings.class_embedding"] = old["extra"][0]
    return new | {"embeddings.position_embedding.weight": _positions(old)}


def _dinov2(shape: Config, model: Config, old: Tensors) -> tuple[Config, Tensors]:
    gated, (registers, first) = (
        shape["activation"] == "swiglu",
        old["extra"][None].tensor_split([-1], 1),
    )
    inner = model.pop("intermediate_size") * (1.5 if gated else 1)
    model |= {
        "model_type": "dinov2",
        "use_swiglu_ffn": gated,
        "mlp_ratio": int(inner / model["hidden_size"]),
    }
    tables = {"cls_token": first, "position_embeddings": _positions(old)[None]}
    if count := registers.shape[1]:
        model |= {"model_type": "dinov2_with_registers", "num_register_tokens": count}
        tables["register_tokens"] = registers
    new = _layers(old, DINOV2_LAYER | (SWIGLU if gated else {}), "encoder.layer.")
    for n in range(shape["layers"]):
        new[f"encoder.layer.{n}.layer_scale1.lambda1"] = old[f"{n}.out.scale"]
        new[f"encoder.layer.{n}.layer_scale2.lambda1"] = old[f"{n}.down.scale"]
    new |= _patches(old, model["patch_size"], "embeddings.patch_embeddings.projection")
    return model, new | _renamed(old, {"last_norm": ["layernorm"]}) | prefixed(
        "embeddings.", tables
    )


def _text_tower(old: Tensors, projection: str) -> Tensors:
    ends = {"last_norm": ["text_model.final_layer_norm"], "projection": [projection]}
    tables = {"token_embedding.weight": old["words"], "position_embedding.weight": old["positions"]}
    layers = _layers(old, CLIP_LAYER, "text_model.encoder.layers.")
    return layers | _renamed(old, ends) | prefixed("text_model.embeddings.", tables)


def _siglip_head(old: Tensors) -> Tensors:
    """Its one query and its keys had been multiplied into a direction for each head.

    That is each head's first key again, under a query that reads only the first.
    """
    heads, width = old["probe"].shape
    step, keys, bias = width // heads, torch.zeros(2 * width, width), torch.zeros(2 * width)
    keys[width::step], bias[:width:step] = old["probe"].float(), step**0.5
    new = _renamed(old, MLP | {"out": ["attention.out_proj"], "norm": ["layernorm"]})
    new["attention.in_proj_weight"] = torch.cat([keys, old["value.weight"]])
    new["attention.in_proj_bias"] = torch.cat([bias, old["value.bias"]])
    return prefixed("head.", new | {"probe": torch.zeros(1, 1, width)})


def _bert(old: Tensors) -> Tensors:
    tables = {
        "word_embeddings.weight": old["words"],
        "position_embeddings.weight": old["positions"],
    }
    tables |= _renamed(old, {"first_norm": ["LayerNorm"]})
    return _layers(old, BERT_LAYER, "encoder.layer.") | prefixed("embeddings.", tables)


def _blip(old: Tensors) -> Tensors:
    names = {
        "transform": ["transform.dense"],
        "norm": ["transform.LayerNorm"],
        "words": ["decoder"],
    }
    head = {"decoder.weight": old["decoder.words"], "bias": old["head.words.bias"]}
    head |= _renamed(under("head.", old), names)
    return (
        prefixed("text_encoder.", _bert(under("encoder.", old)))
        | prefixed("text_decoder.bert.", _bert(under("decoder.", old)))
        | prefixed("text_decoder.cls.predictions.", head)
    )
