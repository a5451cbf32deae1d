"""Tensors in about 85% of their size, with no bit lost."""

from typing import NamedTuple

import numpy as np
import torch
import zstandard
from torch import Tensor

from pipeline.system.tensors import TYPES, Tensors, quick_hash
from pipeline.system.threads import cores, map_ahead

DTYPES = {name: dtype for dtype, name in TYPES.items()}
MOST_THREADS = 4


class Compressed(NamedTuple):
    key: str  # of its zstd frame, which equal tensors share
    dtype: str
    shape: tuple[int, ...]


def compress(tensors: Tensors) -> tuple[Tensors, dict[str, Compressed]]:
    """The frames, and the index that `decompress` needs beside them."""
    frames, index, keys = Tensors(), {}, dict[str, str]()
    for name, tensor in tensors.items():
        key = keys.setdefault(quick_hash({"": tensor}), str(len(keys)))
        index[name] = Compressed(key, TYPES[tensor.dtype], tuple(tensor.shape))
        if key not in frames:
            # Only the byte with the exponent is predictable, so each value's bytes are parted.
            planes = _bytes(tensor.contiguous()).T.tobytes()
            frame = bytearray(zstandard.compress(planes, 1))
            frames[key] = torch.frombuffer(frame, dtype=torch.uint8)
    return frames, index


def decompress(frames: Tensors, index: dict[str, Compressed]) -> Tensors:
    """Raises ValueError or KeyError if they do not fit each other."""

    def one(entry: Compressed) -> Tensor:
        dtype = DTYPES[entry.dtype]
        try:
            planes = np.frombuffer(zstandard.decompress(frames[entry.key].numpy().data), np.uint8)
            tensor = torch.empty(len(planes) // dtype.itemsize, dtype=dtype).view(entry.shape)
        except (zstandard.ZstdError, RuntimeError) as error:
            raise ValueError(error) from error
        np.stack(np.split(planes, dtype.itemsize), 1, out=_bytes(tensor))
        return tensor

    entries, threads = list(dict.fromkeys(index.values())), min(cores(), MOST_THREADS)
    found = dict(zip(entries, map_ahead(one, entries, threads, len(entries)), strict=True))
    return {name: found[entry] for name, entry in index.items()}


def _bytes(tensor: Tensor) -> np.ndarray:
    """(values, bytes of each), with no copy."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(-1, tensor.element_size())
