"""The CUDA paths against the CPU's. `benchmarks/gpu.sh` runs these and the benchmarks."""

import pytest
import torch
from conftest import TINY, ok, relative_error
from test_models import IMAGE_OF, QUESTIONS, batch_of, make

from pipeline import FeatureStore

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("model", ["relation", "updown"])
def test_outputs_and_gradients_equal_the_cpus(model):
    batch, results = batch_of(QUESTIONS, IMAGE_OF, torch.randn(3, 9, 16).half(), [9, 2, 6]), []
    for device in map(torch.device, ("cpu", "cuda")):
        network = make(model=model)[1].train().to(device)
        logits = network(batch.to(device)).logits
        gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        results.append([tensor.cpu() for tensor in (logits, *gradients)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("workers", [(), ("--workers", 1)])
def test_extraction_is_close_to_the_cpus(project, workers):
    extract = ("extract", "--images", "images", *TINY, "--features")
    ok(*extract, "cpu.zarr", "--device", "cpu", "--precision", "fp32")
    ok(*extract, "gpu.zarr", "--device", "cuda", *workers)
    cpu, gpu = FeatureStore("cpu.zarr"), FeatureStore("gpu.zarr")
    assert relative_error(gpu.read(cpu.images), cpu.read(cpu.images)) < 0.01


def test_a_run_moves_between_devices(project):
    ok("train", "--device", "cuda", "--epochs", 5, "--set", "word_vectors=none")
    assert ok("eval", "--device", "cpu")["overall"] > 60
    ok("train", "--device", "cpu", "--epochs", 6, "--set", "word_vectors=none")
    assert (
        ok("ask", "images/0.png", "Name the tint", "--device", "cuda")["answers"][0]["answer"]
        == "red"
    )


@pytest.mark.parametrize("modulation", ["none", "gamma", "beta"])
def test_finetuning_from_stage_one_at_full_size(project, modulation):
    network = (*TINY, "--size", 224, "--blocks", "1:1", "--modulation", modulation)
    settings = ("--epochs", 3, "--set", "word_vectors=none", "--device", "cuda")
    epochs = ok("finetune", "--images", "images", *network, *settings)["epochs"]
    assert epochs[-1]["loss"] < epochs[0]["loss"]
