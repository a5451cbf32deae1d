"""The families of pretrained encoders, and what their defaults cost. Never loads torch."""

from typing import NamedTuple

SIGLIP, DINOV2, BLIP, CLIP = "siglip", "dinov2", "blip-vqa", "clip"

DEFAULT_SOURCES = {
    SIGLIP: "google/siglip-base-patch16-224",
    DINOV2: "facebook/dinov2-base",
    BLIP: "Salesforce/blip-vqa-base",
}

# By the `model_type` in a checkpoint's config.json.
FAMILIES = {
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
    "dinov2": DINOV2,
    "dinov2_with_registers": DINOV2,
    "blip": BLIP,
    "clip": CLIP,
    "clip_vision_model": CLIP,
}


class Cost(NamedTuple):
    download: int  # bytes
    gflop: float  # for one picture, at the checkpoint's own size


COSTS = {
    SIGLIP: Cost(815_000_000, 35.0),
    DINOV2: Cost(346_000_000, 46.3),
    BLIP: Cost(1_540_000_000, 111.0),
}
