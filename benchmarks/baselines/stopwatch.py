"""The device, its arithmetic, and timing a step on it. As a program, prints the device's peak."""

import json
import time
from collections.abc import Callable

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
MIXED = GPU or (
    torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
DTYPE = torch.bfloat16 if MIXED else torch.float32


def rate(step: Callable[[], object], each: int, steps: int) -> float:
    """Items a second, after a warm-up. A GPU runs 25 times the steps."""

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        if GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    seconds(2 if GPU else 1)
    steps *= 25 if GPU else 1
    return each * steps / seconds(steps)


if __name__ == "__main__":
    side = 8192 if GPU else 2048
    a = torch.randn(side, side, device=DEVICE).to(DTYPE)
    peak = max(rate(lambda: a @ a, 2 * side**3, 3) for _ in range(3))
    name = torch.cuda.get_device_name() if GPU else torch.backends.cpu.get_cpu_capability()
    cores = torch.get_num_threads()
    print(json.dumps({"gpu": GPU, "mixed": MIXED, "peak": peak, "name": name, "cores": cores}))
