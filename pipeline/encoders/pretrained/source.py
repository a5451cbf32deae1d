"""A checkpoint's files, in a folder or on Hugging Face. Only JSON and safetensors are read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.system.hub import fetch

Config = dict[str, Any]
WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
OFFLINE = "give a folder that holds the checkpoint"


class Source:
    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self.folder = path if path.is_dir() else None
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(name)):
            raise PipelineError(
                f"'{name}' is neither a folder nor a name on Hugging Face. Give the folder that "
                f"holds config.json and {WEIGHTS}, or a name such as owner/model."
            )

    def find(self, *names: str) -> Path | None:
        """The first of these files that there is, preferring one that needs no download."""
        if self.folder is not None:
            return next((path for n in names if (path := self.folder / n).is_file()), None)
        from huggingface_hub import try_to_load_from_cache

        # The cache gives a path, None, or a mark for a file that the Hub has said it lacks.
        known = {name: try_to_load_from_cache(self.name, name) for name in names}
        cached = [name for name in names if isinstance(known[name], str)]
        failures = []
        for name in cached or [name for name in names if known[name] is None]:
            try:
                return fetch(self.name, name, OFFLINE)
            except PipelineError as error:
                failures.append(error)
        # Only the Hub's own word counts as absence: a lost connection must not change the model.
        for failure in failures:
            if getattr(getattr(failure.__cause__, "response", None), "status_code", 0) != 404:
                raise failure
        return None

    def require(self, *names: str, mend: str = "") -> Path:
        if (path := self.find(*names)) is None:
            mend = mend or "Check the name, or give a folder that save_pretrained wrote."
            raise PipelineError(f"Found no {names[0]} in '{self.name}'. {mend}")
        return path

    @cached_property
    def config(self) -> Config:
        return read_json(self.require("config.json"))

    @cached_property
    def files(self) -> list[Path]:
        """The weights' files."""
        path = self.require(
            WEIGHTS,
            SHARDS,
            mend="Only safetensors are read, since other formats can run code. If you trust the "
            "checkpoint, load it with transformers and write it again with save_pretrained.",
        )
        if path.name == WEIGHTS:
            return [path]
        with self.understood():
            shards = sorted(set(read_json(path)["weight_map"].values()))
            return [self.require(Path(shard).name) for shard in shards]

    def weights(self) -> "Weights":
        held: dict[str, Any] = {}
        for path in self.files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise PipelineError(
                    f"Cannot read {path} as safetensors ({error}). Download or copy it again."
                ) from error
            held |= dict.fromkeys(file.keys(), file)
        return Weights(self.name, held)

    @contextmanager
    def understood(self) -> Iterator[None]:
        """Turns the many ways in which settings and weights can disagree into one refusal."""
        try:
            yield
        except (PipelineError, OSError, MemoryError):
            raise
        except Exception as error:  # transformers and tokenizers raise kinds of their own
            cause = " ".join(str(error).split())[:300]
            raise PipelineError(
                f"Cannot use '{self.name}': its files do not describe a model that can be run "
                f"({type(error).__name__}: {cause}). Save it again with save_pretrained."
            ) from error


class Weights:
    """A checkpoint's tensors below a prefix. Each is read when it is asked for."""

    def __init__(self, source: str, files: dict[str, Any], prefix: str = "") -> None:
        self.source, self._files, self._prefix = source, files, prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files

    def __getitem__(self, name: str) -> Tensor:
        name = self._prefix + name
        if name not in self._files:
            raise PipelineError(
                f"'{self.source}' lacks the tensor {name}, which its config.json calls for. "
                "Give a whole checkpoint."
            )
        return self._files[name].get_tensor(name)

    def under(self, prefix: str) -> "Weights":
        return Weights(self.source, self._files, self._prefix + prefix)

    def around(self, name: str) -> "Weights":
        """The part that holds `name`. A model with a task's head has it under a further prefix."""
        found = min((key for key in self._files if key.endswith(name)), key=len, default=name)
        return Weights(self.source, self._files, found.removesuffix(name))


def compact(tensor: Tensor, source: str) -> Tensor:
    """A copy to keep: a large matrix in float16 where that holds its range, the rest in float32."""
    low, high = tensor.aminmax()
    if not (largest := torch.maximum(-low, high)).isfinite():
        raise PipelineError(f"'{source}' has weights that are not finite. Use another checkpoint.")
    halved = tensor.ndim == 2 and tensor.numel() > 1 << 16 and 1e-2 < largest < 6e4
    dtype = torch.float16 if halved else torch.float32
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def read_json(path: Path) -> Config:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not JSON ({error}). Download or copy it again.") from error
    if not isinstance(found, dict):
        raise PipelineError(f"{path} holds no JSON object. Download or copy it again.")
    return found


def quiet_transformers() -> Any:
    """Import transformers, which takes seconds, without its warnings and progress bars."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    return transformers
