"""A checkpoint's files, in a folder or on Hugging Face. Nothing that can run code is read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.system.hub import Repository
from pipeline.system.shell import quoted
from pipeline.system.tensors import Tensors

Config = dict[str, Any]
CONFIG, WEIGHTS, SHARDS = "config.json", "model.safetensors", ".index.json"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
CONVERTER = (
    "import sys, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() "
    "for k, v in torch.load(sys.argv[1], 'cpu').items()}, sys.argv[2])"
)


class NoWeightsError(PipelineError):
    """The checkpoint has no safetensors under the names that were tried."""


def is_checkpoint(name: str) -> bool:
    """Whether it is a folder, the weights in one, or has the form of owner/model."""
    path = Path(name).expanduser()
    if name != "random" and path.exists():
        return path.is_dir() or path.name == WEIGHTS
    return "/" in name and bool(HUB_NAME.fullmatch(name)) and not name.endswith(FILE_SUFFIXES)


class Checkpoint:
    def __init__(
        self, name: str, option: str = "--weights (in `fit`, BLIP's to --blip-weights)"
    ) -> None:
        """`option` is how a user names another one."""
        self.name, path = name, Path(name).expanduser()
        self._folder = path.parent if path.name == WEIGHTS and path.is_file() else path
        self._hub = None
        if not self._folder.is_dir():
            if path.exists() or not HUB_NAME.fullmatch(name):
                raise PipelineError(
                    f"'{name}' is neither a folder nor a name on Hugging Face. Give the folder "
                    f"that holds {CONFIG} and {WEIGHTS}, or a name such as owner/model."
                )
            self._hub = Repository(name, f"give the checkpoint's folder to {option}")

    @property
    def revision(self) -> str | None:
        """The commit on the Hub from which its files have come."""
        return self._hub.commit if self._hub else None

    def has(self, name: str) -> bool:
        return self._bytes_to_fetch(name) is not None

    def find(self, name: str) -> Path | None:
        if not self.has(name):
            return None
        return self._hub.file(name) if self._hub else self._folder / name

    def json(self, name: str, kind: type = dict) -> Any:
        """Empty if there is no such file."""
        if (path := self.find(name)) is None:
            return kind()
        try:
            found = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise PipelineError(
                f"{path} is not JSON ({error}). Download or copy it again."
            ) from error
        if not isinstance(found, kind):
            raise PipelineError(f"{path} holds the wrong kind of JSON. Download or copy it again.")
        return found

    def download_bytes(self, *names: str) -> int:
        """What `tensors` would have to fetch. It refuses what that would, without fetching it."""
        return sum(self._bytes_to_fetch(file) or 0 for file in self._weight_files(names))

    def tensors(self, *names: str) -> Tensors:
        """From the first of these files that there is, whole or in shards. They are mapped."""
        tensors = Tensors()
        for path in filter(None, map(self.find, self._weight_files(names))):
            try:
                tensors |= load_file(path)
            except (SafetensorError, OSError) as error:
                raise PipelineError(
                    f"Cannot read {path} as safetensors ({error}). Download or copy it again."
                ) from error
        return tensors

    @contextmanager
    def understood(self, mend: str = "") -> Iterator[None]:
        """Turns the many ways in which settings and weights can disagree into one refusal."""
        try:
            yield
        except PipelineError, OSError, MemoryError:
            raise
        except Exception as error:  # each library raises kinds of its own
            cause = " ".join(str(error).split())[:300]
            raise PipelineError(
                f"Cannot use '{self.name}' ({type(error).__name__}: {cause}). "
                + (mend or "Download or save it again, or choose another checkpoint.")
            ) from error

    def _bytes_to_fetch(self, name: str) -> int | None:
        # Some names come from the checkpoint's own settings. Windows' paths cover both kinds.
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise PipelineError(
                f"'{self.name}' names {name!r}, which is outside it. Choose another checkpoint."
            )
        if self._hub:
            return self._hub.bytes_to_fetch(name)
        return 0 if (self._folder / name).is_file() else None

    def _weight_files(self, names: tuple[str, ...]) -> list[str]:
        for name in names:
            if self.has(name):
                return [name]
            if index := self.json(name + SHARDS):
                with self.understood():
                    shards = sorted({Path(shard).name for shard in index["weight_map"].values()})
                if lacking := [shard for shard in shards if not self.has(shard)]:
                    raise PipelineError(
                        f"'{self.name}' lacks {lacking[0]}. Download or copy it again."
                    )
                return shards
        pickle = names[0].replace(WEIGHTS, "pytorch_model.bin")
        if not self.has(pickle):
            raise NoWeightsError(f"Found no {names[0]} in '{self.name}'. Give a whole checkpoint.")
        raise NoWeightsError(self._how_to_convert(pickle, names[0]))

    def _how_to_convert(self, pickle: str, wanted: str) -> str:
        folder, steps = self._folder, []
        if self._hub:
            repository, _, revision = self.name.partition("@")
            folder, pin = Path(Path(repository).name), ["--revision", revision] * bool(revision)
            steps.append(quoted("hf", "download", repository, *pin, "--local-dir", folder))
        steps.append(f'python -c "{CONVERTER}" {quoted(folder / pickle, folder / wanted)}')
        return (
            f"'{self.name}' has its weights only in {pickle}, a pickle, which can run code and is "
            f"never loaded. If you trust it, convert it, and then give the folder {folder}:"
            + "".join(f"\n  {step}" for step in steps)
        )


def compact(tensors: Tensors) -> Tensors:
    """Copies to keep: large matrices in float16 where that holds their range."""
    return {name: _compact(name, tensor) for name, tensor in tensors.items()}


def _compact(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor.clone()
    low, high = tensor.aminmax()
    if not (largest := torch.maximum(-low, high)).isfinite():
        raise ValueError(f"the tensor {name} is not finite")
    halved = tensor.ndim == 2 and tensor.numel() > 1 << 16 and 1e-2 < largest < 6e4
    dtype = torch.float16 if halved else torch.float32
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
