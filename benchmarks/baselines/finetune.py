"""Time fine-tuning done the usual way: the whole backbone is run again for each question."""

import json

import torch
import torchvision

from benchmarks.baselines.stopwatch import DEVICE, MIXED, rate
from benchmarks.baselines.train import GatedTanh
from pipeline.encoders.resnet.attention import SelfAttention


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
        with torch.autocast(DEVICE, torch.bfloat16, enabled=MIXED):
            v, q = backbone(pixels).flatten(2).mT, gru(words(tokens))[1][0]
            joined = torch.cat([v, q[:, None].expand(-1, v.shape[1], -1).to(v)], -1)
            attended = (attend(joined).softmax(1) * v).sum(1)
            loss = nn.functional.cross_entropy(classify(f_v(attended) * f_q(q)), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return rate(step, batch, 2)


if __name__ == "__main__":
    print(json.dumps({"rate": finetune()}))
