"""Pictures as arrays, for those that Pillow cannot read whole. Deep PNG and PPM are here."""

import io
import re
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.pictures.formats import check_size, several_frames

GAP = rb"(?:\s|#[^\r\n]*+)++"
PPM = re.compile(rb"P([2356])" + (GAP + rb"([0-9]+)") * 3 + rb"\s")


class Bands(NamedTuple):
    colour: NDArray  # (height, width) for grey, or (height, width, 3); with 4 it is CMYK
    alpha: NDArray[np.uint8] | None = None
    orientation: int = 1
    profile: bytes | None = None
    inverted: bool = False
    window: Callable[[NDArray], NDArray[np.uint8]] | None = None  # a scan's own way to 8 bits


class Traits(NamedTuple):
    """What a store must know of a picture before it is decoded."""

    deep: bool = False  # it has more than 8 bits a value, or signed ones, and no window
    windowed: bool = False  # it has such values, and its own window
    managed: bool = False  # it has a colour profile that matters, or further bands
    surplus: bool = False  # it has bands or channels beyond those that are shown
    needs_rules_3: bool = False  # rules 2 give other pixels


class Header(NamedTuple):
    traits: Traits
    read: Callable[[], Bands]


def png_header(content: bytes) -> Header | None:
    """None for one of 8 bits or fewer."""
    if content[24:25] != b"\x10":
        return None
    width, height = struct.unpack(">II", content[16:24])
    check_size(width * height, width * height * 8)
    return Header(Traits(deep=True), partial(_png, content))


def _png(content: bytes) -> Bands:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(content))
    alpha = alpha_of(values[..., -1]) if values.shape[2] in (2, 4) else None
    image, orientation = Image.open(io.BytesIO(content), formats=["PNG"]), 1
    if "exif" in image.info or b"eXIf" in content:  # asking decodes the picture once more
        orientation = orientation_of(image)
    return Bands(colour_of(values), alpha, orientation, image.info.get("icc_profile"))


def ppm_header(content: bytes) -> Header | None:
    """None for one of 8 bits. Pillow would stretch deeper values to the header's maximum."""
    if not (found := PPM.match(content)):
        return None
    kind, width, height, top = map(int, found.groups())
    shape, binary = (height, width, 3 if kind in (3, 6) else 1), kind >= 5
    count = height * width * shape[2]
    check_size(width * height)
    end = found.end() + count * (2 if top > 255 else 1)
    if binary and PPM.match(content[end : end + 100].lstrip()):
        raise several_frames()
    if top <= 255:
        return None

    def read() -> Bands:
        if binary:
            values = np.frombuffer(content, ">u2", count, found.end())
        else:
            values = np.fromstring(re.sub(rb"#.*", b"", content[found.end() :]), "u2", sep=" ")
        return Bands(colour_of(values.reshape(shape)))

    return Header(Traits(deep=True, needs_rules_3=shape[2] == 3 or top != 65535), read)


def colour_of(values: NDArray) -> NDArray:
    return values[..., :3] if values.shape[2] >= 3 else values[..., 0]


def alpha_of(band: NDArray) -> NDArray[np.uint8]:
    # Writers put 255 for opaque in deeper bands too.
    top = 1 if band.dtype.kind == "f" else 255 if band.max() == 255 else np.iinfo(band.dtype).max
    return np.rint(np.nan_to_num(band * np.float32(255 / top)).clip(0, 255)).astype(np.uint8)


def is_transparency(band: NDArray[np.uint8]) -> bool:
    """GDAL labels any fourth band as alpha, infrared too. True alpha is mostly clear or opaque."""
    opaque = np.count_nonzero(band == 255)
    return bool(opaque and 2 * (opaque + np.count_nonzero(band == 0)) >= band.size)


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(0x0112, 1))
    except Exception:  # a block that cannot be parsed turns nothing, as in viewers
        return 1
