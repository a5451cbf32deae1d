"""The fast products against plain ones."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline.encoders.pretrained import int8, linear
from pipeline.encoders.pretrained.blip import Blip
from pipeline.encoders.pretrained.checkpoint import load_checkpoint
from pipeline.encoders.pretrained.contrastive import Contrastive
from pipeline.encoders.pretrained.int8 import CENTRED, LOW, Int8Linear

CPU = torch.device("cpu")


def operands(seed, inputs=64, outputs=48):
    seeded = torch.Generator().manual_seed(seed)
    shapes = (2, 9, inputs), (outputs, inputs), (outputs,), (2, 9, outputs)
    return [torch.randn(shape, generator=seeded) for shape in shapes]


@pytest.mark.parametrize("activation", [a for a in linear.ACTIVATIONS if a != "swiglu"])
def test_packed_layers_are_the_public_ones(activation):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert linear.kernels_agree(torch.float32)
    x, weight, bias, residual = operands(0)
    fast, plain = (linear.Linear(weight, bias, CPU, torch.float32, activation, p) for p in (1, 0))
    assert_close(fast(x, residual), plain(x, residual), atol=1e-4, rtol=1e-4)
    assert_close(fast(x[0]), plain(x[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("broken", [lambda weight, rows: weight.T, lambda *_: torch.ops.no.such])
def test_private_operators_that_are_wrong_or_gone_are_noticed(monkeypatch, broken):
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", broken, raising=False)
    assert not linear.kernels_agree(torch.float32)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(2, 130), st.sampled_from([CENTRED, LOW]), st.booleans())
def test_integer_sums_never_saturate(seed, inputs, zero, flat):
    """Without VNNI they would, on weights of one size and inputs at the top of their range."""
    x, weight, bias, _ = operands(seed, inputs)
    x, weight = (x.sign(), weight.sign()) if flat else (x, weight)
    layer = Int8Linear(weight, bias, torch.float32, "none", zero)
    found, layer.product.fast = layer(x), False
    assert_close(found, layer(x), atol=1e-3, rtol=1e-4)


def test_a_huge_token_costs_the_others_nothing():
    x, weight, bias, _ = operands(0)
    x[:, 0], x[:, 1] = x[:, 0] * 1000, 0
    found, exact = Int8Linear(weight, bias, torch.float32, "none", CENTRED)(x), x @ weight.T + bias
    assert ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.02


def test_x86_has_the_integer_kernel():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    assert int8.has_kernel(torch.float32)


@pytest.mark.parametrize("rough", [{"dtype": torch.bfloat16}, {"int8": True}])
def test_priors_stay_close_in_lower_precisions(folders, rough):
    picture, texts = operands(0, inputs=32)[1][:17], ["what color is the circle", "red"] * 8

    def results(**precision):
        blip, siglip = (load_checkpoint(None, str(folders[f])) for f in ("blip-vqa", "siglip"))
        blip = Blip(blip.config, blip.text, CPU, **precision)
        siglip = Contrastive(siglip.config, siglip.text, CPU, **precision)
        return (
            blip.read(picture, texts).answer,
            blip.read(picture, ["a"]).answer,
            siglip.texts(texts),
        )

    for found, exact in zip(results(**rough), results(dtype=torch.float32), strict=True):
        assert found.dtype == torch.float32 and 0 < (found - exact).norm() / exact.norm() < 0.05
