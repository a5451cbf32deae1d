"""Named tensors on disk, always as safetensors: reading one can never run code."""

import errno
import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.files import replacing

Tensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            plain = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
            save_file(plain, partial, metadata={"note": note})
        except SafetensorError as error:
            code = errno.ENOSPC if "No space left" in str(error) else errno.EIO
            raise OSError(code, str(error)) from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask


def load_tensors(path: Path, mend: str) -> tuple[Tensors, str]:
    """Return the tensors and the note saved with them. `mend` is advice for a bad file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            return tensors, (file.metadata() or {}).get("note", "")
    except (SafetensorError, OSError) as error:
        raise PipelineError(f"Cannot read {path} as safetensors ({error}). {mend}") from error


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
