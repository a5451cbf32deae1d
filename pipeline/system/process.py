"""Settings that last as long as the process. They are for commands, never for the Python API."""

import ctypes
import gc
import os
import platform
from functools import cache

SPINS = "1000"


def leads() -> bool:
    """Whether this process is the one that prints results."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def share_cores() -> None:
    """Make OpenMP's idle threads sleep soon. It reads this once, so call it before torch loads.

    By default they spin for milliseconds, on the cores that another command's threads wait for.
    """
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
        os.environ["GOMP_SPINCOUNT"] = SPINS  # GNU's, on Linux
        os.environ["KMP_BLOCKTIME"] = "1"  # Intel's and LLVM's, in milliseconds


def tune_memory() -> None:
    # transformers' imports make a million lasting objects. Searching them for cycles, again and
    # again, takes over a second.
    gc.set_threshold(50_000)
    # Batches differ in shape, and oneDNN would keep hundreds of megabytes of kernels for shapes
    # that never return. These hold what one step needs.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    # glibc would return large blocks to the kernel after every layer, so that each activation is
    # mapped afresh and paid for in page faults.
    if libc := _glibc():
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def trim_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
