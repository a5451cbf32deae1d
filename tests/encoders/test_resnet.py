import pytest
import torch
import torchvision

from pipeline.encoders.resnet.attention import Condition, SelfAttention
from pipeline.encoders.resnet.layout import (
    DEPTHS,
    before,
    end_of,
    format_blocks,
    output_shape,
    parse_blocks,
)
from pipeline.encoders.resnet.network import Backbone
from pipeline.encoders.resnet.weights import load_weights
from pipeline.errors import PipelineError
from pipeline.presets import PRESETS
from pipeline.store.coding import encode
from tests.support import reference
from tests.support.project import relative_error

CPU = torch.device("cpu")


def weights_with_statistics(architecture):
    """Random weights whose batch norms are not the identity, so that folding is tested."""
    torch.manual_seed(0)
    return {
        name: value if value.ndim > 1 else value + 0.2 * torch.rand_like(value)
        for name, value in load_weights(architecture, "random").items()
    }


def layers(architecture, blocks, modulation="none", **options):
    return {
        place: SelfAttention(output_shape(architecture, place[0], 224)[1], modulation, **options)
        for place in parse_blocks(blocks, architecture)
    }


def pixels(count, size):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


@pytest.mark.parametrize("architecture", DEPTHS)
def test_the_table_of_shapes_is_torchvisions(architecture):
    with torch.device("meta"):
        net = torchvision.models.get_model(architecture).eval()
    assert tuple(len(getattr(net, f"layer{s}")) for s in (1, 2, 3, 4)) == DEPTHS[architecture]
    x = torch.empty(1, 3, 75, 75, device="meta")
    for position, layer in enumerate(list(net.children())[:8]):
        x = layer(x)
        if position >= 3:
            assert (x.shape[2], x.shape[1]) == output_shape(architecture, position - 3, 75)


@pytest.mark.parametrize(
    ("architecture", "stage"),
    [("resnet18", 4), ("resnet50", 3), ("resnext50_32x4d", 2), ("wide_resnet50_2", 1)],
)
def test_the_fast_network_equals_torchvision_even_with_attention_at_zero(architecture, stage):
    weights, x = weights_with_statistics(architecture), pixels(2, 50)
    expected = reference.resnet(architecture, weights, stage, x)
    for attention in ({}, layers(architecture, f"1:1+{stage}:2")):
        fast = Backbone(architecture, weights, None, end_of(architecture, stage), attention)
        assert relative_error(fast(x).detach(), expected) < 1e-5
        assert relative_error(fast.for_inference(CPU, torch.float32)(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("attention-34-b3", 81_921),
        ("attention-34-s123-b1", 107_523),
        ("attention-34-b246", 245_763),
        ("attention-34-gamma", 248_832),
        ("attention-34-beta", 1_573_635),
        ("attention-152", 3_932_163),
        ("attention-152-beta", 15_731_715),
    ],
)
def test_parameter_counts_are_the_papers(preset, count):
    name, settings = PRESETS[preset].features["backbone"], PRESETS[preset].settings
    attention = layers(name, settings["blocks"], settings.get("modulation", "none"))
    network = Backbone(name, load_weights(name, "random"), None, end_of(name, 3), attention)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize(("architecture", "size"), [("resnet18", 68), ("resnext50_32x4d", 24)])
@pytest.mark.parametrize(
    ("modulation", "sigmoid"), [("none", False), ("gamma", False), ("gamma", True), ("beta", False)]
)
def test_outputs_and_gradients_equal_the_equations(architecture, size, modulation, sigmoid):
    """At 68 px stage 1 has 289 locations, which takes the kernel that avoids the K×K matrix."""
    weights = {k: v.double() for k, v in weights_with_statistics(architecture).items()}
    attention = layers(architecture, "1:2+2:1", modulation, question_units=5, sigmoid=sigmoid)
    for layer in attention.values():
        if modulation != "gamma":
            layer.gamma.data.fill_(0.5)
        layer.double()
    network = Backbone(architecture, weights, None, end_of(architecture, 2), attention)
    x, owner = pixels(2, size), torch.tensor([0, 0, 1])
    h = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    if modulation == "none":
        fast, slow = network(x), reference.resnet(architecture, weights, 2, x, attention)
    else:
        fast = network(x, Condition(h, owner))
        slow = reference.resnet(architecture, weights, 2, x[owner], attention, h)
    # Both normalise the pixels in float32, in their own ways; the rest is float64.
    assert relative_error(fast.detach(), slow.detach()) < 1e-5
    inputs = [*network.parameters(), *([] if modulation == "none" else [h])]
    direction = torch.randn_like(slow)
    gradients = (torch.autograd.grad(out, inputs, direction) for out in (fast, slow))
    for ours, theirs in zip(*gradients, strict=True):
        assert relative_error(ours, theirs) < 1e-3


@pytest.mark.parametrize("blocks", ["1:1", "3:1", "3:2"])
def test_running_from_the_cached_cut_equals_running_from_pixels(blocks):
    weights, attention = weights_with_statistics("resnet18"), layers("resnet18", blocks)
    for layer in attention.values():
        layer.gamma.data.fill_(0.5)
    x, cut = pixels(2, 96), before("resnet18", min(attention))
    with torch.no_grad():
        whole = Backbone("resnet18", weights, None, (3, 2), attention)(x)
        cached = encode(Backbone("resnet18", weights, None, cut, {})(x), "uint8").decode()
        side = output_shape("resnet18", cut[0], 96)[0]
        rest = Backbone("resnet18", weights, cut, (3, 2), attention)
        assert relative_error(rest(cached.unflatten(1, (side, side))), whole) < 0.005


def test_stage_one_keeps_no_square_matrix_for_the_backward_pass():
    largest = []
    hooks = (lambda t: largest.append(t.numel()) or t, lambda t: t)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        SelfAttention(64)(torch.randn(1, 3136, 64))
    assert max(largest) <= 3136 * 64


def test_blocks_are_read_and_checked():
    assert format_blocks(parse_blocks("3: 4, 2 + 1,2:1", "resnet34")) == "1:1+2:1+3:2,4"
    for text, message in (("3:7", "no block 7"), ("3:0", "from 1"), ("three", "STAGES:BLOCKS")):
        with pytest.raises(PipelineError, match=message):
            parse_blocks(text, "resnet34")
