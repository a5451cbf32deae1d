"""On a GPU, each network gives what it gives on the CPU."""

import pytest
import torch

from pipeline.encoders.pretrained import adapter_of
from pipeline.priors.blip import Blip
from pipeline.text.sentences import SentenceEncoder, load_sentence_encoder
from tests.pretrained.support import TEXTS, features, pictures, read
from tests.support.checkpoints import MAKERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def results(folders, family, device, precision):
    spec, vision, text = read(folders[family])
    yield (rows := features(spec, vision, pictures(), precision, device))
    yield SentenceEncoder(*load_sentence_encoder(str(folders["bert"])), device)(TEXTS)
    if family == "blip-vqa":
        blip = Blip(adapter_of(spec, vision, text), device, precision)
        yield (reading := blip.read(rows[0], TEXTS)).answer
        yield reading.meaning @ blip.meanings(TEXTS).T


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", MAKERS)
def test_a_gpu_agrees_with_the_cpu(folders, family, precision):
    expected = results(folders, family, torch.device("cpu"), "fp32")
    found = results(folders, family, torch.device("cuda"), precision)
    for ours, exact in zip(found, expected, strict=True):
        assert ours.is_cuda and (ours.cpu() - exact).norm() < 0.05 * exact.norm()
