"""A frozen sentence encoder, such as MiniLM: from questions to vectors."""

from collections.abc import Callable, Sequence

import torch
from tokenizers import normalizers
from torch import Tensor, nn

from pipeline.encoders import migrations
from pipeline.encoders.accelerate import Accelerated
from pipeline.encoders.accelerate.linear import linear_layer
from pipeline.encoders.checkpoint import CONFIG, WEIGHTS, Checkpoint, Config, compact
from pipeline.encoders.interface import Network
from pipeline.encoders.libraries.transformers.building import (
    build,
    check_plain,
    essentials,
    settings_of,
)
from pipeline.encoders.tokens import TOKENIZER, Splitter, as_tensor, by_length, read_tokenizer
from pipeline.errors import PipelineError
from pipeline.settings import MINILM
from pipeline.system.tensors import Tensors, prefixed, under

LONGEST = 128  # tokens; the rest of a text is dropped
DENSE = "dense."


def _weighted_mean(x: Tensor) -> Tensor:
    places = torch.arange(1, x.shape[1] + 1, dtype=x.dtype, device=x.device)
    return places @ x / places.sum()


# By sentence-transformers' names, today's and the earlier ones, in its order. From (B, T, C).
POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x: x[:, 0]),
    "max": ("max_tokens", lambda x: x.amax(1)),
    "mean": ("mean_tokens", lambda x: x.mean(1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(1) / x.shape[1] ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda x: x[:, -1]),
}
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


def sentence_checkpoint(source: str) -> Checkpoint:
    return Checkpoint(source, "--set sentence_encoder=FOLDER")


def load_sentence_encoder(source: str) -> tuple[Config, Tensors]:
    """`source` is a folder or a name on Hugging Face. The result is all that is needed later."""
    checkpoint = sentence_checkpoint(source)
    with checkpoint.understood():
        if not (given := checkpoint.json(CONFIG)):
            raise PipelineError(
                f"Found no {CONFIG} in '{source}'. Choose a sentence encoder such as {MINILM}."
            )
        check_plain(checkpoint, given)
        settings = settings_of(given)
        if (
            settings.is_encoder_decoder
            or settings.sub_configs
            or not hasattr(settings, "vocab_size")
        ):
            raise PipelineError(
                f"'{source}' is a model of type '{settings.model_type}', which is no sentence "
                f"encoder. Choose one such as {MINILM}."
            )
        if (tokenizer := read_tokenizer(checkpoint)) is None:
            raise PipelineError(f"'{source}' has no tokenizer.json. Save its tokenizer there too.")
        # RoBERTa's kind starts its positions at 2.
        places = given.get("max_position_embeddings", LONGEST + 2) - 2 * (
            settings.model_type != "bert"
        )
        if checkpoint.json("sentence_bert_config.json").get("do_lower_case"):
            steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        stored = as_tensor(tokenizer, min(LONGEST, places), settings.vocab_size)
        config, dense = _after_the_tokens(checkpoint, Splitter(stored))
        config["transformers"] = essentials(given)
        tensors = compact(checkpoint.tensors(WEIGHTS) | dense) | {TOKENIZER: stored}
        sentence_network(config, tensors)  # refuses tensors that do not fit
    return config, tensors


def _after_the_tokens(checkpoint: Checkpoint, split: Splitter) -> tuple[Config, Tensors]:
    """What sentence-transformers' files say. Without them, the vector is the tokens' mean."""
    config: Config = {"pooling": ["mean"], "dense": [], "prompt": "", "skipped": 0}
    tensors, modules = Tensors(), checkpoint.json("modules.json", list)
    usage = checkpoint.json("config_sentence_transformers.json") if modules else {}
    config["prompt"] = (usage.get("prompts") or {}).get(usage.get("default_prompt_name")) or ""
    for module in modules:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        # A model standardizes these vectors itself, and their length tells it something.
        if kind == "Transformer" or (kind == "Normalize" and module is modules[-1]):
            continue
        given = checkpoint.json(f"{folder}/{CONFIG}")
        if not given and kind in ("Pooling", "Dense"):  # `cp *` leaves the subfolders behind
            raise PipelineError(
                f"'{checkpoint.name}' lacks {folder}/{CONFIG}. Download or copy it again."
            )
        if kind == "Pooling":
            earlier = [
                name for name, (key, _) in POOLINGS.items() if given.get(f"pooling_mode_{key}")
            ]
            modes = given.get("pooling_mode") or earlier or "mean"
            config["pooling"] = [modes] if isinstance(modes, str) else modes
            if config["prompt"] and not given.get("include_prompt", True):
                config["skipped"] = len(split([config["prompt"]])[0]) - 1
        elif kind == "Dense" and not given.get("use_residual"):
            weights = checkpoint.tensors(f"{folder}/{WEIGHTS}")
            tensors |= prefixed(f"{DENSE}{len(config['dense'])}.", weights)
            config["dense"].append(given.get("activation_function", "Tanh").rpartition(".")[2])
        else:
            raise PipelineError(
                f"'{checkpoint.name}' has a module of type {kind} that cannot be run here. Choose "
                f"a sentence encoder with pooling and plain dense layers only, such as {MINILM}."
            )
    return config, tensors


def sentence_network(config: Config, tensors: Tensors) -> Network:
    """From ids (B, T) with no padding to (B, units)."""
    model, dense = build(None, settings_of(config["transformers"]), tensors), nn.Sequential()
    for number, activation in enumerate(config["dense"]):
        part = under(f"{DENSE}{number}.linear.", tensors)
        dense.extend([linear_layer(part["weight"], part.get("bias")), ACTIVATIONS[activation]()])
    poolings, skipped = [POOLINGS[name][1] for name in config["pooling"]], config["skipped"]

    def run(ids: Tensor) -> Tensor:
        # The mask says that no token is padding, which some models would otherwise guess by its id.
        states = model(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
        states = states[:, min(skipped, ids.shape[1] - 1) :]
        return dense(torch.cat([pool(states) for pool in poolings], 1))

    return Network(nn.ModuleList([model, dense]), run)


class SentenceEncoder:
    """Threads may share one. It computes in float32, so a text's neighbours do not change it."""

    def __init__(self, config: Config, weights: Tensors, device: torch.device) -> None:
        config, weights = migrations.sentence_encoder(config, weights)
        self._device, self._prompt, self._split = (
            device,
            config["prompt"],
            Splitter(weights[TOKENIZER]),
        )
        example = (torch.zeros(1, 2, dtype=torch.long),)
        self._network = Accelerated(*sentence_network(config, weights), example, device, "fp32")

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """(B, units), on the device."""
        rows = [ids or [0] for ids in self._split([self._prompt + text for text in texts])]
        return by_length(rows, self._network, self._device)
