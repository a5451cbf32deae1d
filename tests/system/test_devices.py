import os
import subprocess
import sys

import pytest
import torch

from pipeline import PipelineError
from pipeline.system import devices
from pipeline.system.devices import borrowed, choose_device, claim_device, has_bf16


@pytest.fixture
def machine(monkeypatch):
    """Pretend to have GPUs of some capabilities, and a torch built for some."""

    def install(built, *gpus):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")

    devices._best_device.cache_clear()
    yield install
    devices._best_device.cache_clear()


@pytest.mark.parametrize(
    ("built", "gpus", "chosen"),
    [
        ("sm_75 sm_86 sm_120", [(8, 9)], "cuda:0"),
        ("sm_75 sm_86 sm_120", [(6, 1)], "cpu"),
        ("sm_75 sm_86 sm_120", [(7, 0), (8, 0), (12, 0)], "cuda:2"),
        ("sm_80 sm_90a", [(12, 0)], "cpu"),
        ("sm_80 compute_90", [(12, 0)], "cuda:0"),
        ("gfx90a gfx942", [(9, 4)], "cuda:0"),
    ],
)
def test_auto_takes_only_a_gpu_that_torch_has_kernels_for(machine, capsys, built, gpus, chosen):
    machine(built, *gpus)
    assert str(choose_device("auto")) == chosen
    assert ("no kernels" in capsys.readouterr().err) == (chosen == "cpu")


def test_such_a_gpu_is_refused_when_asked_for(machine):
    machine("sm_75", (6, 1))
    with pytest.raises(PipelineError, match=r"no kernels for the Some GPU .* 6\.1"):
        choose_device("cuda")


def test_mps_is_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(PipelineError, match="Apple"):
        choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert choose_device("mps").type == "mps" != choose_device("auto").type
    assert not has_bf16(torch.device("mps"))


def test_a_borrowed_process_is_given_back_unchanged(monkeypatch):
    tuned = []
    monkeypatch.setattr(devices, "tune_memory", lambda: tuned.append(True))
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    with borrowed():
        claim_device("cpu")
        torch.set_num_threads(threads + 1)
        torch.manual_seed(12345)
    assert (tuned, torch.get_num_threads()) == ([], threads)
    assert torch.equal(torch.get_rng_state(), random)
    claim_device("cpu")
    assert tuned


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "ACTIVE"}])
def test_the_wait_policy_is_set_without_torch_and_yields_to_the_users(own):
    script = (
        "import os, sys; from pipeline.system.process import share_cores; share_cores();"
        "print('torch' in sys.modules, 'GOMP_SPINCOUNT' in os.environ)"
    )
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_", "KMP_"))}
    printed = subprocess.check_output([sys.executable, "-c", script], env=clean | own, text=True)
    assert printed.split() == ["False", str(not own)]


@pytest.mark.parametrize("setting", ["pass", "torch.backends.fp32_precision = 'tf32'"])
def test_tf32_is_off_inside_and_as_the_caller_had_it_afterwards(setting):
    script = f"""
import torch
from pipeline.system.devices import without_tf32
{setting}
state = lambda: [x.fp32_precision for x in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn)]
before = state()
with without_tf32():
    assert state() == ["ieee", "ieee"] and not torch.backends.cudnn.allow_tf32
assert state() == before == ["tf32", "tf32"]
assert {setting != "pass"} or torch.backends.cudnn.allow_tf32
"""
    subprocess.run([sys.executable, "-c", script], check=True)
