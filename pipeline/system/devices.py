"""Choosing the device and the arithmetic."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import pyarrow as pa
import torch

from pipeline.errors import PipelineError
from pipeline.system.console import say
from pipeline.system.process import trim_memory, tune_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_borrowed: ContextVar[ExitStack | None] = ContextVar("borrowed", default=None)


def choose_device(name: str) -> torch.device:
    if name.lower() == "auto":
        return _best_device()
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdecimal()):
        raise PipelineError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise PipelineError(
            "Device 'mps' is not available: it needs a Mac with Apple silicon. Use --device cpu."
        )
    if kind != "cuda":
        return torch.device(kind)
    if int(index or 0) >= torch.cuda.device_count():
        raise PipelineError(
            f"Device '{name}' is not available: PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use --device cpu, or install a CUDA build of torch and a driver."
        )
    if lack := _lacking_kernels(int(index or 0)):
        raise PipelineError(f"{lack} Install a build of torch that has, or use --device cpu.")
    return torch.device("cuda", int(index or 0))


@cache  # so that it speaks once
def _best_device() -> torch.device:
    lack = None
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if not (lack := _lacking_kernels(index)):
            return torch.device("cuda", index)
    if lack:
        say(f"{lack} Using the CPU. Another build of torch may have them.")
    return torch.device("cpu")


def _lacking_kernels(index: int) -> str | None:
    """Why the installed torch cannot compute on a GPU. Asking starts no context on it.

    Machine code (sm_) runs on later GPUs of its own generation, and PTX (compute_) on all later.
    """
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)[af]?", a) for a in torch.cuda.get_arch_list())
    built = [(match[1], int(match[2]), int(match[3])) for match in matches if match]
    has = torch.cuda.get_device_capability(index)
    if not built or any(  # ROCm names its targets otherwise
        (major, minor) <= has and (kind == "compute" or major == has[0])
        for kind, major, minor in built
    ):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {has[0]}.{has[1]})."
    )


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    # ONEDNN_MAX_CPU_ISA may hold the kernels below what the processor has.
    return device.type == "cpu" and bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def claim_device(name: str) -> torch.device:
    """Choose the device, and set up the process for it: for good, unless inside `borrowed`."""
    device, undo = choose_device(name), _borrowed.get()
    if undo is None:
        tune_memory()
    if device.type == "cuda":
        if undo is not None:
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            undo.enter_context(without_tf32())
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
    return device


@contextmanager
def without_tf32() -> Iterator[None]:
    """So that fp32 means float32: by default cuDNN rounds it to ten bits."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for layers in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, layers, "fp32_precision", layers.fp32_precision)
        with suppress(RuntimeError):  # it cannot be read once a caller has used `fp32_precision`
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
        for layers in (cudnn.conv, cudnn.rnn):
            layers.fp32_precision = "ieee"
        yield


@contextmanager
def borrowed() -> Iterator[None]:
    """For the Python API: leave the caller's threads, random numbers and GPU as they were."""
    with ExitStack() as undo:
        undo.callback(_borrowed.reset, _borrowed.set(undo))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def release_freed_memory() -> None:
    """Hand back the blocks that `claim_device` has malloc keep, so that gaps do not add up."""
    pa.default_memory_pool().release_unused()
    trim_memory()
