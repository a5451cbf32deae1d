"""Stock recipes to compare with. Random weights and batches: they are stopwatches only."""

import runpy
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.models.top_down import GatedTanh
from pipeline.questions.discovery import find_data
from pipeline.runs.folder import Run
from pipeline.store.reader import FeatureStore
from pipeline.system.devices import choose_device, has_bf16
from pipeline.system.prefetch import map_tensors
from pipeline.training.distributed import Ranks
from pipeline.training.loop import Trainer
from pipeline.training.start import Inputs, Questions

DEVICE = choose_device("auto")


def rate(step: Callable[[], object], each: int, steps: int = 3) -> float:
    """Items a second, after one step to warm up."""

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    seconds(1)
    steps *= 30 if DEVICE.type == "cuda" else 1
    return each * steps / seconds(steps)


def _mixed() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=has_bf16(DEVICE))


def describe_device() -> dict[str, float]:
    """`peak` is operations a second in a large product, in the arithmetic that `auto` picks."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    dtype = torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    a = torch.randn(side, side, device=DEVICE).to(dtype)
    peak = max(rate(lambda: a @ a, 2 * side**3, 10) for _ in range(3))
    return {"gpu": DEVICE.type == "cuda", "peak": peak}


def operations_per_question(path: str) -> float:
    """Those of our own matrix products, in the first training step of a run."""
    run = Run(Path(path))
    questions = Questions.read(find_data(run.data_unless(None), []), run.manifest.recipe.splits)
    trainer = Trainer(run, Inputs.match(questions, FeatureStore(run.store)), Ranks(DEVICE))
    rows = trainer.plan(1)[0]
    with FlopCounterMode(display=False) as counter:
        trainer.backward(map_tensors(lambda tensor: tensor.to(DEVICE), trainer.lesson(rows)))
    return counter.get_total_flops() / len(rows)


def predict(baselines: str, batch: int = 128) -> float:
    """The training baseline's model, forward only, in mixed precision."""
    model = runpy.run_path(f"{baselines}/train_baseline.py")["Model"](1024).to(DEVICE).eval()
    features = torch.rand(batch, 196, 1024, device=DEVICE)
    features = features.bfloat16() if has_bf16(DEVICE) else features
    tokens = torch.randint(15_000, (batch, 14), device=DEVICE)
    with torch.inference_mode(), _mixed():
        return rate(lambda: model(features, tokens).argmax(1), batch)


def finetune(batch: int = 64) -> float:
    """ResNet-34 with self-attention in 3:2,4,6, run from pixels for each question, and updown.

    It has mixed precision and channels-last, and pays nothing for decoding.
    """
    nn, resnet = torch.nn, torchvision.models.resnet34().eval().requires_grad_(False)
    layers = nn.ModuleList(SelfAttention(256) for _ in range(3))
    for block, layer in zip(resnet.layer3[1::2], layers, strict=True):
        block.conv2.register_forward_hook(
            lambda _m, _x, y, layer=layer: layer(y.flatten(2).mT).mT.unflatten(2, y.shape[2:])
        )
    backbone = nn.Sequential(*list(resnet.children())[:7])
    backbone.to(DEVICE, memory_format=torch.channels_last)
    words, gru = nn.Embedding(3000, 300), nn.GRU(300, 1024, batch_first=True)
    attend = nn.Sequential(GatedTanh(256 + 1024, 512), nn.Linear(512, 1))
    f_v, f_q = GatedTanh(256, 512), GatedTanh(1024, 512)
    classify = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 3000))
    trained = nn.ModuleList([layers, words, gru, attend, f_v, f_q, classify]).to(DEVICE)
    optimizer = torch.optim.Adam(trained.parameters(), amsgrad=True, fused=True)
    pixels = torch.rand(batch, 224, 224, 3, device=DEVICE).permute(0, 3, 1, 2)
    tokens, answers = (torch.randint(3000, s, device=DEVICE) for s in ((batch, 14), (batch,)))

    def step() -> None:
        with _mixed():
            v, q = backbone(pixels).flatten(2).mT, gru(words(tokens))[1][0]
            joined = torch.cat([v, q[:, None].expand(-1, v.shape[1], -1).to(v)], -1)
            attended = (attend(joined).softmax(1) * v).sum(1)
            loss = nn.functional.cross_entropy(classify(f_v(attended) * f_q(q)), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return rate(step, batch)
