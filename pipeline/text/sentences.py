"""A frozen sentence encoder, such as MiniLM: from questions to vectors."""

import json
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.encoders.pretrained import naming
from pipeline.encoders.pretrained.linear import native_dtype
from pipeline.encoders.pretrained.source import Config, Source, compact, quiet_transformers
from pipeline.encoders.pretrained.tokens import (
    TOKENIZER,
    Splitter,
    as_tensor,
    packed,
    read_tokenizer,
)
from pipeline.encoders.pretrained.transformer import Parts, TextTransformer
from pipeline.errors import PipelineError
from pipeline.system.tensors import Tensors

DEFAULT_SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_DOWNLOAD = 91_000_000  # bytes
LONGEST = 128  # tokens; the rest of a text is dropped
BERT_DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12}


def load_sentence_encoder(source: str) -> tuple[Config, Tensors]:
    """`source` is a folder or a name on Hugging Face. The result is all that is needed later."""
    files = Source(source)
    with files.understood():
        given = files.config
        plain = given.get("position_embedding_type", "absolute") == "absolute"
        is_bert = given.get("model_type") == "bert" and plain and not given.get("is_decoder")
        config, tensors, words = _bert(files) if is_bert else _other(files)
        if (tokenizer := read_tokenizer(files)) is None:
            raise PipelineError(f"'{source}' has no tokenizer.json. Save its tokenizer there too.")
        # RoBERTa's kind starts its positions at 2.
        places = given.get("max_position_embeddings", LONGEST + 2) - (0 if is_bert else 2)
        stored = as_tensor(tokenizer, min(LONGEST, places), words)
        tensors = {
            k: compact(t, source) if t.is_floating_point() else t for k, t in tensors.items()
        }
    return config, tensors | {TOKENIZER: stored}


def _bert(source: Source) -> tuple[Config, Tensors, int]:
    shape = naming.shape(SimpleNamespace(**BERT_DEFAULTS | source.config), source.name, True)
    weights = source.weights().around("embeddings.word_embeddings.weight")
    tensors = naming.bert(weights, naming.BERT_LAYER, shape["layers"])
    first_segment = weights["embeddings.token_type_embeddings.weight"][0].float()
    tensors["positions"] = tensors["positions"][:LONGEST] + first_segment
    words, units = tensors["words"].shape
    if units % shape["heads"]:
        raise ValueError(f"{units} channels do not divide among {shape['heads']} heads")
    return {"units": units, "shape": shape}, tensors, words


def _other(source: Source) -> tuple[Config, Tensors, int]:
    settings = _settings(source.config)
    if settings.is_encoder_decoder or settings.sub_configs or not hasattr(settings, "vocab_size"):
        raise PipelineError(
            f"'{source.name}' is a model of type '{settings.model_type}', which is no sentence "
            f"encoder. Choose one such as {DEFAULT_SOURCE}."
        )
    transformers = quiet_transformers()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModel.from_pretrained(
        source.files[0].parent,
        config=settings,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise ValueError(f"it lacks the tensor {min(missing)}")
    tensors = {k: t for k, t in model.state_dict().items() if not k.startswith("pooler.")}
    stored = json.loads(settings.to_json_string(use_diff=False))
    stored = {k: v for k, v in stored.items() if k not in ("_name_or_path", "transformers_version")}
    return {"units": settings.hidden_size, "transformers": stored}, tensors, settings.vocab_size


def _settings(given: Config) -> Any:
    """Only transformers' own classes: these keys could name code to fetch."""
    ignored = ("auto_map", "_implementation", "quantization_config", "transformers_weights")
    known = quiet_transformers().CONFIG_MAPPING
    if (kind := given.get("model_type")) not in known:
        raise PipelineError(
            f"transformers has no model of type '{kind}', and a checkpoint's own code is never "
            f"run. Choose a sentence encoder such as {DEFAULT_SOURCE}."
        )
    return known[kind].from_dict({k: v for k, v in given.items() if not k.endswith(ignored)})


class SentenceEncoder:
    """Results are float32, on the device. Threads may share one."""

    def __init__(
        self,
        config: Config,
        weights: Tensors,
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.units: int = config["units"]
        self.device, self._split = device, Splitter(weights[TOKENIZER])
        if "shape" in config:
            parts = Parts(weights, config["shape"], device, dtype or native_dtype(device))
            self._network: Any = TextTransformer(parts)
        else:
            settings = _settings(config["transformers"])
            with torch.random.fork_rng([]):  # building it draws weights
                model = quiet_transformers().AutoModel.from_config(settings, dtype=torch.float32)
            model.load_state_dict(
                weights, strict=False
            )  # they lack the pooler, and add a tokenizer
            self._network = model.to(device).eval()

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """(B, units): the mean over each text's tokens."""
        means = torch.empty(len(texts), self.units, device=self.device)
        for n, states in enumerate(self._states(texts)):
            torch.mean(states, 0, out=means[n])
        return means

    @torch.no_grad()
    def tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """(B, N, units), padded with zeros, and (B, N), which is true at the tokens."""
        if not texts:
            nothing = torch.empty(0, 0, self.units, device=self.device)
            return nothing, nothing[..., 0].bool()
        return _padded(list(self._states(texts)))

    def _states(self, texts: Sequence[str]) -> Iterator[Tensor]:
        for start in range(0, len(texts), 4096):
            rows = [ids or [0] for ids in self._split(texts[start : start + 4096])]
            for part in packed(rows, self.device):
                if isinstance(self._network, TextTransformer):
                    yield from part.split(self._network.read(part))
                    continue
                ids, mask = _padded(part.split(part.ids))
                states = self._network(input_ids=ids, attention_mask=mask.long())[0]
                yield from (row[:length] for row, length in zip(states, part.lengths, strict=True))


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(rows, batch_first=True)
    mask = torch.arange(padded.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return padded, mask.to(padded.device)
