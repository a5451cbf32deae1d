"""On a GPU, each network gives what it gives on the CPU."""

import pytest
import torch

from pipeline.encoders.pretrained.blip import Blip
from pipeline.encoders.pretrained.checkpoint import load_checkpoint
from pipeline.encoders.pretrained.contrastive import Contrastive
from pipeline.encoders.pretrained.vision import VisionTower
from pipeline.text.sentences import SentenceEncoder, load_sentence_encoder
from tests.support.checkpoints import MAKERS, SIZE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TEXTS = ["what color is the circle", "red"]


def results(folders, family, device, precision):
    found = load_checkpoint(None, str(folders[family]))
    pixels = torch.arange(2 * SIZE * SIZE * 3).remainder(251).byte().view(2, SIZE, SIZE, 3)
    yield (features := VisionTower(found.config, found.vision, device, precision)(pixels).float())
    yield SentenceEncoder(*load_sentence_encoder(str(folders["bert"])), device)(TEXTS)
    if family == "blip-vqa":
        blip = Blip(found.config, found.text, device)
        for questions in (TEXTS, TEXTS * 20):
            yield (reading := blip.read(features[0], questions)).answer
            yield reading.meaning @ blip.meanings(TEXTS).T
    elif found.text:
        prior = Contrastive(found.config, found.text, device)
        yield from (prior.pooled(features), prior.local(features), prior.texts(TEXTS))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", MAKERS)
def test_a_gpu_agrees_with_the_cpu(folders, family, precision):
    expected = results(folders, family, torch.device("cpu"), "fp32")
    found = results(folders, family, torch.device("cuda"), precision)
    for ours, exact in zip(found, expected, strict=True):
        assert ours.is_cuda and (ours.cpu() - exact).norm() < 0.05 * exact.norm()
