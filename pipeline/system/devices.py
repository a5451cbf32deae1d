"""Choosing the device and the arithmetic."""

import ctypes
import os
import platform
from functools import cache

import torch

from pipeline.errors import PipelineError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise PipelineError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise PipelineError(
            f"Device '{name}' is not available: PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use --device cpu, or install a CUDA build of torch and a driver."
        )
    return torch.device("cuda", int(index or 0))


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def claim_device(name: str) -> torch.device:
    """Choose the device, and set up the process for it. For commands, not for the Python API."""
    device = choose_device(name)
    _keep_freed_memory()
    # Batches differ in shape, and oneDNN would keep hundreds of megabytes of kernels for shapes
    # that never return. These hold what one step needs.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means float32
    return device


def _keep_freed_memory() -> None:
    """Make glibc reuse large blocks instead of returning them to the kernel after every layer.

    Otherwise each activation is mapped afresh and paid for in page faults.
    """
    if libc := _glibc():
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def release_freed_memory() -> None:
    """Hand those blocks back, so that the gaps between them do not add up."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
