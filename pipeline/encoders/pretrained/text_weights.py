"""The part of a checkpoint that only a prior needs: heads, text towers and the tokenizer."""

from typing import Any

import torch
from tokenizers import Tokenizer

from pipeline.encoders.pretrained import naming
from pipeline.encoders.pretrained.families import BLIP, DINOV2, SIGLIP
from pipeline.encoders.pretrained.source import Config, Source, Weights, read_json
from pipeline.encoders.pretrained.tokens import TOKENIZER, as_tensor, read_tokenizer
from pipeline.errors import PipelineError
from pipeline.system.console import say
from pipeline.system.tensors import Tensors, prefixed

CLIP_WORDS = "text_model.embeddings.token_embedding.weight"


def read_text(
    source: Source, weights: Weights, family: str, settings: Any
) -> tuple[Config | None, Tensors]:
    if family == BLIP and not (
        "text_encoder.embeddings.word_embeddings.weight" in weights
        and "text_decoder.bert.embeddings.word_embeddings.weight" in weights
    ):
        raise PipelineError(
            f"'{source.name}' is a BLIP that does not answer questions. Give one saved from "
            "BlipForQuestionAnswering."
        )
    if family == DINOV2:
        return None, {}
    weights = weights.around(CLIP_WORDS)
    reads = family == BLIP or CLIP_WORDS in weights
    if not reads or (tokenizer := read_tokenizer(source)) is None:
        lacks = "tokenizer" if reads else "text model"
        say(f"'{source.name}' has no {lacks}, so its features come without a prior for answers.")
        return None, {}
    reading = settings.text_config
    config = naming.shape(reading, source.name, post_norm=family == BLIP)
    if family == BLIP:
        tensors = _blip(weights, config, reading)
    elif family == SIGLIP:
        config["pad"] = _padding(source, tokenizer, reading)
        tensors = _tower(weights, config, "text_model.head")
        tensors |= _siglip_head(weights.under("vision_model.head."), settings.vision_config)
    else:
        # Early CLIPs give 2 as their end token, and mean the last of the vocabulary.
        config["end"] = None if reading.eos_token_id == 2 else reading.eos_token_id
        head = {"norm": ["vision_model.post_layernorm"], "out": ["visual_projection"]}
        tensors = _tower(weights, config, "text_projection")
        tensors |= prefixed("head.", naming.renamed(weights, head))
    words, places = (len(tensors[f"encoder.{table}"]) for table in ("words", "positions"))
    return config, tensors | {TOKENIZER: as_tensor(tokenizer, places, words)}


def _padding(source: Source, tokenizer: Tokenizer, reading: Any) -> int:
    """SigLIP attends to its padding, and config.json often names another token than was used."""
    path = source.find("tokenizer_config.json")
    token = read_json(path).get("pad_token") if path else None
    token = token["content"] if isinstance(token, dict) else token
    found = tokenizer.token_to_id(token) if token else None
    return int(reading.pad_token_id or 0) if found is None else found


def _tower(weights: Weights, config: Config, projection: str) -> Tensors:
    ends = {"last_norm": ["text_model.final_layer_norm"], "projection": [projection]}
    blocks = weights.under("text_model.encoder.layers.")
    tensors = {
        "words": weights[CLIP_WORDS],
        "positions": weights["text_model.embeddings.position_embedding.weight"],
        **naming.layers(blocks, naming.CLIP_LAYER, config["layers"]),
        **naming.renamed(weights, ends),
    }
    return prefixed("encoder.", tensors)


def _siglip_head(weights: Weights, seeing: Any) -> Tensors:
    """The head attends with one fixed query, so its keys reduce to one direction for each head."""
    # In float64, so that every machine rounds it to the same float32, and so to the same hash.
    queries, keys, values = weights["attention.in_proj_weight"].double().chunk(3)
    query_bias, _, value_bias = weights["attention.in_proj_bias"].double().chunk(3)
    heads = seeing.num_attention_heads
    query = (queries @ weights["probe"].double().flatten() + query_bias).view(heads, -1)
    probe = torch.einsum("hd,hdc->hc", query, keys.unflatten(0, (heads, -1)))
    names = {"out": ["attention.out_proj"], "norm": ["layernorm"]}
    tensors = naming.renamed(weights, names | {"up": ["mlp.fc1"], "down": ["mlp.fc2"]})
    tensors |= {"value.weight": values, "value.bias": value_bias}
    return prefixed("head.", tensors | {"probe": probe / query.shape[1] ** 0.5})


def _blip(weights: Weights, config: Config, reading: Any) -> Tensors:
    encoder, decoder = (
        naming.bert(weights.under(part), naming.BLIP_TEXT_LAYER, config["layers"])
        for part in ("text_encoder.", "text_decoder.bert.")
    )
    head = weights.under("text_decoder.cls.predictions.")
    names = {"transform": ["transform.dense"], "norm": ["transform.LayerNorm"]}
    tensors = prefixed("head.", naming.renamed(head, names))
    tensors["head.words.bias"] = head["decoder.bias" if "decoder.bias" in head else "bias"]
    if "decoder.weight" in head and not torch.equal(head["decoder.weight"], decoder["words"]):
        tensors["head.words.weight"] = head["decoder.weight"]
    # BLIP's vocabulary ends with [DEC] and [ENC]. It was trained with [ENC] in place of [CLS],
    # which transformers' tokenizer leaves there.
    start, words = int(reading.bos_token_id), len(decoder["words"])
    if not 0 <= start < words or not 0 <= reading.sep_token_id < words:
        raise ValueError("bos_token_id or sep_token_id is outside the vocabulary")
    config["first"] = start + 1 if start + 2 == words else None
    config["start"], config["end"] = start, int(reading.sep_token_id)
    return tensors | prefixed("encoder.", encoder) | prefixed("decoder.", decoder)
