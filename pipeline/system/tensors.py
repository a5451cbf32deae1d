"""Named tensors on disk, always as safetensors: reading one can never run code."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.system.files import write_bytes

Tensors = dict[str, Tensor]


def serialize(tensors: Mapping[str, Tensor], note: str = "") -> bytes:
    plain = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    return save(plain, metadata={"note": note})


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    write_bytes(path, serialize(tensors, note))


def load_tensors(path: Path, mend: str) -> tuple[Tensors, str]:
    """Return the tensors and the note saved with them. `mend` is advice for a bad file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            return tensors, (file.metadata() or {}).get("note", "")
    except (SafetensorError, OSError) as error:
        raise PipelineError(f"Cannot read {path} as safetensors ({error}). {mend}") from error


def checked_tensors(read: Callable[[], bytes], expected_hash: str, name: str, mend: str) -> Tensors:
    try:
        tensors = load(read())
    except (SafetensorError, FileNotFoundError) as error:
        raise PipelineError(f"{name} is missing or damaged. {mend}") from error
    if tensors_hash(tensors) != expected_hash:
        raise PipelineError(f"{name} fails its checksum. {mend}")
    return tensors


def tensors_hash(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{tuple(value.shape)}".encode())
        digest.update(value.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()[:32]


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: value for name, value in tensors.items()}
