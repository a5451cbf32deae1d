"""The rows of both papers' tables. `published` is the paper's figure, never one of ours."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import unknown


@dataclass(frozen=True)
class Preset:
    features: dict[str, Any]  # for `extract` and `finetune`
    settings: dict[str, Any]  # for `train` and `finetune`
    published: float | None = None


# Neither paper has our additions, so its presets switch them off.
PAPER = {
    "word_vectors": "glove",
    "rule": "2016",
    "prior": False,
    "location_positions": False,
    "normalize": "unit",
    "answer_vectors": False,
    "word_dropout": 0.0,
    "feature_noise": 0.0,
    "inner_rate": 1.0,
    "warmup_steps": 0,
    "average_steps": 0,
}


def _relation(published: float | None, **changes: Any) -> Preset:
    features = {"backbone": "resnet152", "stage": 4, "size": 448}
    settings = {"model": "relation", "loss": "softmax", "optimizer": "amsgrad"}
    settings |= {"learning_rate": 7e-4, **changes}  # type: ignore[dict-item]
    return Preset(features, PAPER | settings, published)


def _attention(depth: int, published: float, **changes: Any) -> Preset:
    features = {"backbone": f"resnet{depth}", "stage": 3, "size": 224}
    settings = {"model": "updown", "loss": "binary", "optimizer": "adamax", "learning_rate": 2e-2}
    return Preset(features, PAPER | settings | changes, published)


PRESETS = {
    "relation": _relation(62.9),
    "relation-baseline": _relation(61.0, scales=()),
    "relation-scale-3": _relation(62.2, scales=(3,)),
    "relation-scale-7": _relation(62.3, scales=(7,)),
    "relation-scale-13": _relation(62.4, scales=(13,)),
    "relation-scale-all": _relation(62.2, scales=("all",)),
    "relation-scale-7-13": _relation(62.7, scales=(7, 13)),
    "relation-no-position": _relation(62.6, word_positions=False),
    "relation-no-masked-attention": _relation(61.8, masked_attention=False),
    "relation-no-fusion-gate": _relation(62.5, fusion_gate=False),
    "relation-no-attentive-pooling": _relation(62.5, attentive_pooling=False),
    "relation-no-visual-relations": _relation(62.0, visual_relations=False),
    **{f"relation-k-{k}": _relation(None, top_k=k) for k in (20, 60, 140, 196)},
    "relation-test": _relation(67.4, splits=("train", "val")),
    "relation-bottom-up": _relation(69.3, splits=("train", "val")),
    "updown-34": _attention(34, 55.00),
    "attention-34-s123-b1": _attention(34, 55.11, blocks="1,2,3:1"),
    "attention-34-s123-b2": _attention(34, 55.17, blocks="1,2,3:2"),
    "attention-34-s123-b3": _attention(34, 55.27, blocks="1,2,3:3"),
    "attention-34-b1": _attention(34, 55.25, blocks="3:1"),
    "attention-34-b3": _attention(34, 55.42, blocks="3:3"),
    "attention-34-b4": _attention(34, 55.33, blocks="3:4"),
    "attention-34-b6": _attention(34, 55.31, blocks="3:6"),
    "attention-34-b135": _attention(34, 55.45, blocks="3:1,3,5"),
    "attention-34-b246": _attention(34, 55.56, blocks="3:2,4,6"),
    "attention-34-gamma": _attention(34, 52.26, blocks="3:1,3,5", modulation="gamma"),
    "attention-34-beta": _attention(34, 55.32, blocks="3:1,3,5", modulation="beta"),
    "updown-152": _attention(152, 57.10),
    "attention-152": _attention(152, 58.05, blocks="3:2,18,36"),
    "attention-152-beta": _attention(152, 58.35, blocks="3:2,18,36", modulation="beta"),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]
