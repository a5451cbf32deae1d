"""The fast layers against plain ones, and the pass that puts them in."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pipeline.encoders.accelerate import Accelerated, int8, linear
from pipeline.encoders.accelerate.int8 import CENTRED, LOW, Int8Linear, Quantizer
from tests.pretrained.support import CPU, EXACT
from tests.support.checkpoints import randomized
from tests.support.project import relative_error


def layer_of(weight, bias):
    layer = nn.Linear(*weight.T.shape)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def operands(seed, inputs=64, outputs=48):
    seeded = torch.Generator().manual_seed(seed)
    shapes = (2, 9, inputs), (outputs, inputs), (outputs,), (2, 9, outputs)
    return [torch.randn(shape, generator=seeded) for shape in shapes]


@pytest.mark.parametrize("activation", linear.ACTIVATIONS)
def test_packed_layers_are_the_public_ones(activation):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert linear.kernels_agree(torch.float32)
    x, weight, bias, _ = operands(0)
    fast, plain = (
        linear.Linear(layer_of(weight, bias), torch.float32, activation, p) for p in (1, 0)
    )
    assert_close(fast(x), plain(x), atol=1e-4, rtol=1e-4)
    assert_close(fast(x[0]), plain(x[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("broken", [lambda weight, rows: weight.T, lambda *_: torch.ops.no.such])
def test_private_operators_that_are_wrong_or_gone_are_noticed(monkeypatch, broken):
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", broken, raising=False)
    assert not linear.kernels_agree(torch.float32)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(1, 130), st.sampled_from([CENTRED, LOW]), st.booleans())
def test_integer_sums_never_saturate(seed, inputs, zero, flat):
    """Without VNNI they would, on weights of one size and inputs at the top of their range."""
    x, weight, bias, _ = operands(seed, inputs)
    x, weight = (x.sign(), weight.sign()) if flat else (x, weight)
    layer = Int8Linear(layer_of(weight, bias), torch.float32, "none", Quantizer(zero))
    found, layer.product.fast = layer(x), False
    assert_close(found, layer(x), atol=1e-3, rtol=1e-4)


def test_a_huge_token_costs_the_others_nothing():
    x, weight, bias, _ = operands(0)
    x[:, 0], x[:, 1] = x[:, 0] * 1000, 0
    found, exact = (
        Int8Linear(layer_of(weight, bias), torch.float32, "none", Quantizer(CENTRED))(x),
        x @ weight.T + bias,
    )
    assert ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.02


def test_x86_has_the_integer_kernel():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    assert int8.has_kernel(torch.float32)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.act, self.wiring = nn.Linear(8, 8), nn.Linear(8, 8), nn.GELU(), wiring
        self.conv, self.norm, self.relu = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
        )
        self.same, self.capped = nn.Identity(), nn.ReLU6()

    def forward(self, x):
        return self.wiring(self, x)


# Only the first two may be fused whole. In the others, that would change the result.
WIRINGS = {
    "mlp": lambda m, x: m.b(m.act(m.a(x))),
    "convolution": lambda m, x: m.relu(m.norm(m.conv(x))),
    "read again": lambda m, x: m.act(y := m.a(x)) + y,
    "read again through a module": lambda m, x: m.act(y := m.a(x)) + m.same(y),
    "also returned": lambda m, x: [y := m.a(x), m.act(y)][0],
    "one activation twice": lambda m, x: m.act(m.a(x)) + m.act(x),
    "one layer twice": lambda m, x: m.a(m.act(m.a(x))),
    "weights read directly": lambda m, x: m.a(x) + functional.linear(x, m.a.weight),
    "an unknown activation": lambda m, x: m.capped(m.a(x * 20)),
    "before the norm too": lambda m, x: m.norm(y := m.conv(x)) + y,
    "a shortcut in place": lambda m, x: m.relu(m.norm(m.conv(x)).add_(x)),
    "input changed between layers": lambda m, x: m.a(y := x.clone()) + m.b(y.add_(1)),
    "one input for two layers": lambda m, x: m.a(y := x + 1) * m.b(y),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_the_pass_keeps_what_a_module_computes(name):
    torch.manual_seed(0)
    plain, x = randomized(Wired(WIRINGS[name])), torch.randn(2, 8, 8, 8)
    for precision, most in (("fp32", 1e-5), ("bf16", 0.02), ("int8", 0.04)):
        module = copy.deepcopy(plain)
        fast = Accelerated(module, module, (x[:1],), CPU, precision)
        assert relative_error(fast(x).float(), plain(x).detach()) < most
        untouched = [m(x.clone()).equal(x) for m in (module.act, module.relu)]
        assert untouched == [name == "mlp", name == "convolution"]


def test_layers_that_read_one_tensor_quantize_it_once(monkeypatch):
    module, seen = Wired(WIRINGS["one input for two layers"]), []
    fast, quantized = (
        Accelerated(module, module, (torch.ones(1, 8),), CPU, "int8"),
        Quantizer._quantized,
    )
    monkeypatch.setattr(Quantizer, "_quantized", lambda q, x: seen.append(x) or quantized(q, x))
    assert not fast(torch.ones(1, 8)).equal(fast(torch.zeros(1, 8)))
    assert len(seen) == 2


def test_public_operators_stand_in_for_private_ones(monkeypatch):
    plain, x = randomized(Wired(WIRINGS["mlp"])), torch.randn(2, 8)
    monkeypatch.setattr(linear, "can_pack", lambda dtype: False)
    module = copy.deepcopy(plain)
    assert_close(Accelerated(module, module, (x,), CPU, "fp32")(x), plain(x), **EXACT)
