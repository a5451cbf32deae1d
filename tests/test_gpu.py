"""The CUDA paths against the CPU's. `benchmarks/gpu.sh` runs these and the benchmarks."""

from functools import partial

import numpy as np
import pytest
import torch

from pipeline import FeatureStore
from pipeline.models.grouping import Grouping
from pipeline.models.kernels.gated_scores import gated_scores
from pipeline.system.prefetch import map_tensors
from pipeline.training.cuda_graph import GraphedStep
from tests.models.test_models import IMAGE_OF, QUESTIONS, batch_of, make
from tests.support.project import TINY, ok, relative_error
from tests.training.test_cuda_graph import learn, outcome, train_batch_of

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


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("locations", [1, 49, 196])
def test_the_triton_kernels_equal_the_cpus(dtype, error, locations):
    pytest.importorskip("triton")
    images, direction = Grouping.of(np.array([3, 0, 1, 20])), torch.randn(24, locations)
    inputs = [torch.randn(s).to(dtype) for s in ((4, locations, 1024), (24, 1024))]
    inputs.append(torch.randn(512))
    on_gpu = [tensor.cuda().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    ours = gated_scores(*on_gpu, map_tensors(torch.Tensor.cuda, images))
    theirs = gated_scores(*exact, images)
    assert "InRegisters" in ours.grad_fn.name()
    ours = (ours, *torch.autograd.grad(ours, on_gpu, direction.cuda()))
    theirs = (theirs, *torch.autograd.grad(theirs, exact, direction.double()))
    for got, expected in zip(ours, theirs, strict=True):
        assert relative_error(got.detach().cpu().double(), expected.detach()) < error


@pytest.mark.parametrize("model", ["relation", "updown"])
def test_a_replayed_step_equals_a_plain_one_and_never_waits(model):
    plain, recorded = (make(model=model)[1].train().cuda() for _ in range(2))
    replay = GraphedStep(partial(learn, recorded), torch.device("cuda", 0))
    few, many = [(1, [2, 3])], list(zip(IMAGE_OF, QUESTIONS, strict=True))
    for batch in ((few,), (many,), (few,), (many, [9, 2, 6]), (few, [3, 3, 3]), (many[1:],)):
        lesson = train_batch_of(*batch, device="cuda")
        expected = outcome(plain, learn(plain, lesson))
        torch.testing.assert_close(outcome(recorded, replay(lesson)), expected)
    torch.cuda.set_sync_debug_mode("error")
    try:
        replay(lesson)
    finally:
        torch.cuda.set_sync_debug_mode("default")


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
