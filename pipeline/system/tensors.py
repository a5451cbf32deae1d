"""Named tensors on disk, always as safetensors: reading one can never run code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.system.files import replacing
from pipeline.system.signals import uninterrupted

Tensors = dict[str, Tensor]

QUICK = "xxh3-"
TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class DamagedFileError(PipelineError):
    """The file itself is at fault, and not the way to it."""


def _bytes_of(tensor: Tensor) -> memoryview:
    """No copy, for a contiguous tensor on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _pieces(tensors: Mapping[str, Tensor], note: str) -> list[bytes | memoryview]:
    """A safetensors file, as its header and views of the tensors.

    The library's own writers copy everything first, or leave their scratch file after a kill.
    """
    # The format allows no gaps, so tensors of whole cache lines go first. A matrix that is mapped
    # off one is multiplied by other kernels, which round differently.
    order = {name: (t.nbytes % 64 > 0, -t.element_size(), name) for name, t in tensors.items()}
    plain = {
        k: tensors[k].detach().cpu().contiguous() for k in sorted(order, key=order.__getitem__)
    }
    metadata = {"note": note, "checksum": quick_hash(plain, note)}
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, value in plain.items():
        span = [end, end := end + value.nbytes]
        header[name] = {"dtype": TYPES[value.dtype], "shape": value.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # mapped tensors then start on a cache line
    return [len(text).to_bytes(8, "little"), text, *map(_bytes_of, plain.values())]


def serialize(tensors: Mapping[str, Tensor], note: str = "") -> bytes:
    return b"".join(_pieces(tensors, note))


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    """The file carries a checksum of its tensors and its note."""
    with replacing(path) as partial:
        write_tensors(partial, tensors, note)


def write_tensors(scratch: Path, tensors: Mapping[str, Tensor], note: str) -> None:
    with scratch.open("wb") as file:
        file.writelines(_pieces(tensors, note))


def _mapped(path: Path) -> tuple[Tensors, dict[str, str]]:
    with uninterrupted(), safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def load_tensors(path: Path, mend: str, mapped: bool = False) -> tuple[Tensors, str]:
    """Return the tensors and the note saved with them. `mend` is advice for a bad file.

    `mapped` tensors are not copied. They keep the file open, so Windows cannot replace it.
    """
    try:
        tensors, metadata = _mapped(path)
    except (SafetensorError, OSError) as error:
        raise PipelineError(f"Cannot read {path} as safetensors ({error}). {mend}") from error
    note, checksum = metadata.get("note", ""), metadata.get("checksum", "")
    if checksum.startswith(QUICK) and checksum != quick_hash(tensors, note):
        raise PipelineError(f"{path} fails its checksum. {mend}")
    return tensors if mapped else {name: value.clone() for name, value in tensors.items()}, note


def checked_tensors(
    source: Path | Callable[[], bytes], expected_hash: str, name: str, mend: str
) -> Tensors:
    """Frozen weights, against either kind of hash. A path is mapped, and so never copied."""
    try:
        if isinstance(source, Path):
            tensors = _mapped(source)[0]
        else:
            content = source()
            with uninterrupted():
                tensors = load(content)
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFileError(f"{name} is missing or damaged. {mend}") from error
    if (quick_hash if expected_hash.startswith(QUICK) else tensors_hash)(tensors) != expected_hash:
        raise DamagedFileError(f"{name} fails its checksum. {mend}")
    return tensors


def quick_hash(tensors: Mapping[str, Tensor], note: str = "") -> str:
    """Of names, types, shapes and bytes, at the speed of memory. It finds accidents, not fraud."""
    digest = xxhash.xxh3_128(json.dumps(note).encode())
    for name, value in sorted(tensors.items()):
        digest.update(json.dumps([name, str(value.dtype), value.shape]).encode())
        digest.update(_bytes_of(value))
    return QUICK + digest.hexdigest()


def tensors_hash(tensors: Mapping[str, Tensor]) -> str:
    """Of the values as float32. It names a ResNet's weights in every format of store and run."""
    digest = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{tuple(value.shape)}".encode())
        digest.update(_bytes_of(value.float()))
    return digest.hexdigest()[:32]


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: value for name, value in tensors.items()}
