"""The pictures that Pillow cannot read whole: 16-bit PNG, and TIFF with deep or further bands."""

import io
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TIFF_SIGNS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # TIFF's photometric interpretations
PREMULTIPLIED, ALPHA = 1, 2  # and its kinds of further band


class Bands(NamedTuple):
    colour: NDArray  # (height, width, 3), or (height, width) for grey
    alpha: NDArray[np.uint8] | None
    orientation: int
    profile: bytes | None
    inverted: bool = False


class Header(NamedTuple):
    width: int
    height: int
    decoded_bytes: int
    deep: bool
    read: Callable[[], Bands]


def header(content: bytes) -> Header | None:
    """None for any other picture."""
    if content.startswith(b"\x89PNG") and content[24:25] == b"\x10":
        width, height = struct.unpack(">II", content[16:24])
        return Header(width, height, width * height * 8, True, partial(_png, content))
    if not content.startswith(TIFF_SIGNS):
        return None
    import tifffile

    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    if page.dtype is None or page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
        return None
    deep = page.dtype not in (np.uint8, np.bool_)
    usual = 3 if page.photometric == RGB else 1
    if not deep and (page.samplesperpixel == usual or page.bitspersample < 8):
        return None
    return Header(page.imagewidth, page.imagelength, page.nbytes, deep, partial(_tiff, page))


def is_transparency(band: NDArray[np.uint8]) -> bool:
    """GDAL labels any fourth band as alpha, infrared too. True alpha is mostly clear or opaque."""
    opaque = np.count_nonzero(band == 255)
    return bool(opaque and 2 * (opaque + np.count_nonzero(band == 0)) >= band.size)


def _png(content: bytes) -> Bands:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(content))
    alpha = _alpha(values[..., -1]) if values.shape[2] in (2, 4) else None
    image, orientation = Image.open(io.BytesIO(content), formats=["PNG"]), 1
    if "exif" in image.info or b"eXIf" in content:  # asking decodes the picture once more
        orientation = orientation_of(image)
    return Bands(_colour(values), alpha, orientation, image.info.get("icc_profile"))


def _tiff(page: Any) -> Bands:
    # The shape is (bands in planes, depth, height, width, interleaved bands).
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
    colour, alpha = _colour(values), None
    kind = page.extrasamples[-1] if page.extrasamples else None
    if kind in (PREMULTIPLIED, ALPHA) and is_transparency(last := _alpha(values[..., -1])):
        colour, alpha = _colour(values[..., :-1]), last
        if kind == PREMULTIPLIED:
            share = np.maximum(alpha, 1) / np.float32(255)
            whole = colour / (share[..., None] if colour.ndim == 3 else share)
            colour = whole.clip(0, 255).round().astype(np.uint8) if colour.itemsize == 1 else whole
    orientation, profile = page.tags.valueof("Orientation", 1), page.tags.valueof(34675)
    return Bands(colour, alpha, int(orientation), profile, page.photometric == WHITE_IS_ZERO)


def _colour(values: NDArray) -> NDArray:
    return values[..., :3] if values.shape[2] >= 3 else values[..., 0]


def _alpha(band: NDArray) -> NDArray[np.uint8]:
    # Writers put 255 for opaque in deeper bands too.
    top = 1 if band.dtype.kind == "f" else 255 if band.max() == 255 else np.iinfo(band.dtype).max
    return np.rint(np.nan_to_num(band * np.float32(255 / top)).clip(0, 255)).astype(np.uint8)


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(0x0112, 1))
    except Exception:  # a block that cannot be parsed turns nothing, as in viewers
        return 1
