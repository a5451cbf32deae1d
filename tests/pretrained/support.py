import json

import msgspec
import torch

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.pretrained import Pretrained
from pipeline.encoders.spec import Extraction
from tests.support import checkpoints as tiny

CPU = torch.device("cpu")
EXACT = {"atol": 1e-4, "rtol": 1e-4}  # float32, summed in another order
TEXTS = ["What color is the circle?", "how many", "Is there a red square left of it?", ""]


def read(folder, size=None):
    """The spec, as a store gives it back, and the two sets of tensors."""
    spec, vision, text = Pretrained(str(folder), size).read()
    return msgspec.json.decode(msgspec.json.encode(spec), type=Extraction), vision, text


def pictures(size=tiny.SIZE, count=3):
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=seeded)


def normalized(pixels):
    x = (pixels / 255 - torch.tensor(tiny.MEAN)) / torch.tensor(tiny.SPREAD)
    return x.permute(0, 3, 1, 2).contiguous()


def features(spec, vision, pixels, precision="fp32", device=CPU):
    spec = msgspec.structs.replace(spec, precision=precision)
    return Encoder(spec, vision, device)(pixels.numpy()).clone()


def original(folder):
    import transformers

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder).eval().requires_grad_(False)


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
