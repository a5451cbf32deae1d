"""Colour profiles. The encoders were trained on sRGB, which is what a viewer shows."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def changes_colours(profile: bytes | None, mode: str) -> bool:
    return isinstance(profile, bytes) and _transform(profile, mode) is not None


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> Any:
    """None for a profile that changes nothing, or that is unusable, which viewers pass over too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ValueError, ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
