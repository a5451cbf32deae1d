"""The pretrained networks' shapes with random weights, to time a machine that has no network.

python -m benchmarks.networks outline FOLDER   with a network: a Hub cache that lacks the weights
python -m benchmarks.networks fill FOLDER      there: add random ones
"""

import sys
from pathlib import Path

from pipeline.encoders.defaults import BLIP, DEFAULT_SOURCES, SIGLIP
from pipeline.settings import MINILM
from pipeline.system.hub import discreetly

NETWORKS = (DEFAULT_SOURCES[SIGLIP], DEFAULT_SOURCES[BLIP], MINILM)


def outline(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    for name in NETWORKS:
        with discreetly():
            snapshot_download(name, cache_dir=folder, allow_patterns=["*.json", "*.txt"])


def fill(folder: Path) -> None:
    import transformers

    for snapshot in folder.glob("*/snapshots/*"):
        if not (snapshot / "model.safetensors").exists():
            config = transformers.AutoConfig.from_pretrained(snapshot)
            kinds = {"blip": transformers.BlipForQuestionAnswering}
            kind = kinds.get(config.model_type) or transformers.MODEL_MAPPING[type(config)]
            kind(config).save_pretrained(snapshot / "random")
            (snapshot / "random/model.safetensors").rename(snapshot / "model.safetensors")


if __name__ == "__main__":
    {"outline": outline, "fill": fill}[sys.argv[1]](Path(sys.argv[2]))
