"""Deep pictures under pixel rules 1, which the stores and runs made with them keep."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def load(image: Image.Image, content: bytes) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which is near black for 12-bit data."""
    tiles = list(getattr(image, "tile", ()))
    layouts = [tile.args[0] if isinstance(tile.args, tuple) else tile.args for tile in tiles]
    image.load()
    swapped = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    if not layouts or layouts[0] not in swapped or np.asarray(image).max() >= 16:
        return image
    low, other = Image.open(io.BytesIO(content), formats=[str(image.format)]), swapped[layouts[0]]
    low.tile = [
        tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
        for tile in tiles
    ]
    whole = Image.fromarray(eight_bits(np.asarray(image, np.uint16) << 8 | np.asarray(low)))
    whole.info = low.info
    return whole


def eight_bits(values: NDArray) -> NDArray[np.uint8]:
    """Scale by the narrowest usual range that holds the values; else stretch their own range."""
    floating = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    tops = [top for top in (1, 255, 4095, 65535)[0 if floating else 1 :] if high <= top]
    if low >= 0 and tops:
        low, high = 0, tops[0]
    return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
