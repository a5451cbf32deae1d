"""A map as colour over a picture. As brightness, it would look like a lesion on a scan."""

import base64
import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Red, green, blue and opacity, at even steps from no weight to the top of the scale.
STOPS = (
    (40, 80, 255, 0),
    (30, 130, 255, 70),
    (0, 205, 170, 115),
    (255, 205, 0, 145),
    (240, 25, 70, 170),
)
GRADIENT = f"linear-gradient(90deg, {', '.join(f'rgb{stop[:3]}' for stop in STOPS)})"  # CSS
LEAST_TOP = 2.0  # or a map that prefers no place would be red all over
LEAST_DROP = 0.05  # or a part that hardly matters would be red


class Heat(NamedTuple):
    """A map that covers the whole picture, as the encoder's grid did."""

    levels: NDArray  # from 0 to 1
    top: float  # the weight of level 1, as a multiple of an even share or as a fall in probability

    @classmethod
    def of(cls, weights: NDArray) -> Heat:
        shares = weights * weights.size / max(float(weights.sum()), 1e-12)
        top = max(LEAST_TOP, float(shares.max()))
        return cls((shares / top).astype(np.float32), top)

    @classmethod
    def of_drops(cls, drops: NDArray) -> Heat:
        top = max(LEAST_DROP, float(drops.max()))
        return cls((drops / top).astype(np.float32), top)

    def layer(self, size: tuple[int, int]) -> Image.Image:
        smooth = Image.fromarray(self.levels).resize(size, Image.Resampling.BILINEAR)
        steps = np.linspace(0, 1, len(STOPS))
        bands = [np.interp(np.asarray(smooth), steps, band) for band in zip(*STOPS, strict=True)]
        return Image.fromarray(np.stack(bands, -1).astype(np.uint8))

    def over(self, picture: Image.Image) -> Image.Image:
        return Image.alpha_composite(picture.convert("RGBA"), self.layer(picture.size)).convert(
            "RGB"
        )


def data_address(picture: Image.Image, **options: object) -> str:
    """For a page's `src`."""
    kind, file = "png" if picture.mode == "RGBA" else "jpeg", io.BytesIO()
    picture.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
