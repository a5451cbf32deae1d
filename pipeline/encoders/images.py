"""From a picture's bytes to the pixels that an encoder sees. `extract` and `ask` share this."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from pipeline.encoders import bands, first_rules
from pipeline.encoders.colour import changes_colours, in_srgb
from pipeline.encoders.depth import eight_bits, range_for, span_of
from pipeline.encoders.spec import PIXEL_RULES, Extraction, Range

MAX_PIXELS = 100_000_000
MAX_DECODED_BYTES = 1 << 30
# Above this, a picture is shrunk before it is turned and its colours are converted.
LARGE_PIXELS = 2_000_000
# Named, so that no file reaches a decoder that starts another program, as PostScript's does.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, BMP, TIFF, GIF and PPM"
SURE_SIGNS = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|....ftypavif", re.DOTALL)
OTHER_SIGNS = re.compile(rb"BM|GIF8|P[1-6f]\s|II[*+]\0|MM\0[*+]|....ftyp(hei|mif1)", re.DOTALL)
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of odd EXIF blocks


class BadImageError(Exception):
    """The reason why a file cannot be used as an image."""


class Traits(NamedTuple):
    deep: bool = False  # it has more than 8 bits a value, or signed ones
    managed: bool = False  # it has a colour profile that matters, or further bands


class _Flat(NamedTuple):
    """An opaque picture of 8 bits, and what is still to be done to it."""

    image: Image.Image  # RGB, grey or CMYK
    orientation: int
    profile: bytes | None

    def finished(self) -> Image.Image:
        image = in_srgb(self.image, self.profile)
        return image.transpose(TURNS[self.orientation]) if self.orientation in TURNS else image


def looks_like_picture(start: bytes, surely: bool = False) -> bool:
    return bool(SURE_SIGNS.match(start) or (not surely and OTHER_SIGNS.match(start)))


def pixels_of(content: bytes | Image.Image, spec: Extraction) -> NDArray[np.uint8]:
    """What the encoder sees: the whole picture, uncropped, as (size, size, 3) bytes."""
    shape, resampling = (spec.size, spec.size), Image.Resampling[spec.resampling.upper()]
    with _reasons():
        flat = _flat(content, spec, spec.size if spec.decode == "reduced" else 0)
        if spec.pixel_rules > 1 and flat.image.width * flat.image.height > LARGE_PIXELS:
            return np.asarray(flat._replace(image=flat.image.resize(shape, resampling)).finished())
        return np.asarray(flat.finished().resize(shape, resampling))


def picture_of(content: bytes | Image.Image, spec: Extraction | None = None) -> Image.Image:
    """The picture at its own size, upright and in 8-bit RGB, by the spec's rules.

    Where no spec gives a range, a deep picture is scaled as a store of it alone would be.
    """
    with _reasons():
        picture = _flat(content, spec, 0).finished().copy()
    picture.info = {}  # or it would be turned and converted again
    return picture


def traits_of(content: bytes) -> Traits:
    """Reads only the header."""
    with suppress(BadImageError), _reasons():
        if described := bands.header(content):
            return Traits(described.deep, managed=not described.deep)
        image = _open(content)
        mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
        return Traits(_has_deep_mode(image), changes_colours(image.info.get("icc_profile"), mode))
    return Traits()


def deep_values(content: bytes) -> NDArray:
    """The values of a deep picture."""
    with _reasons():
        read = _bands(content)
        return np.asarray(_open(content)) if read is None else read.colour


@contextmanager
def _reasons() -> Iterator[None]:
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImageError(_too_large()) from None
    except UnidentifiedImageError:
        raise BadImageError(
            "cannot be decoded: damaged, or an unsupported format; convert it to JPEG or PNG"
        ) from None
    except Exception as error:  # the decoders raise many kinds on damaged files
        raise BadImageError(f"truncated or damaged ({error})") from error


def _too_large() -> str:
    return f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImageError(f"{width}×{height} is {_too_large()}")


def _open(content: bytes) -> Image.Image:
    if not content:
        raise BadImageError("the file is empty")
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    _check_size(*image.size)
    return image


def _bands(content: bytes) -> bands.Bands | None:
    """None for a picture that Pillow reads whole."""
    if (described := bands.header(content)) is None:
        return None
    _check_size(described.width, described.height)
    if described.decoded_bytes > MAX_DECODED_BYTES:
        raise BadImageError(
            f"its bands take more than the limit of {MAX_DECODED_BYTES:,} bytes; scale it down"
        )
    return described.read()


def _flat(content: bytes | Image.Image, spec: Extraction | None, least_side: int) -> _Flat:
    """Given `least_side`, a JPEG is decoded at a half, a quarter or an eighth, if as much stays."""
    rules, span = (spec.pixel_rules, spec.range) if spec else (PIXEL_RULES, None)
    if isinstance(content, Image.Image):
        image = content
    elif rules > 1 and (read := _bands(content)):
        return _Flat(_on_white(_from_bands(read, span)), read.orientation, read.profile)
    else:
        image = _open(content)
        if least_side:
            image.draft(None, (least_side, least_side))
        image = first_rules.load(image, content) if rules == 1 else image
    image.load()  # before the orientation is read: Pillow turns a TIFF as it loads it
    orientation = bands.orientation_of(image)
    profile = image.info.get("icc_profile") if rules > 1 else None
    if _has_deep_mode(image):
        values = np.asarray(image)
        image = Image.fromarray(
            first_rules.eight_bits(values) if rules == 1 else _scaled(values, span)
        )
    elif rules > 1 and image.format == "TIFF" and image.mode in ("RGBA", "LA"):
        is_alpha = bands.is_transparency(np.asarray(image.getchannel("A")))
        image = image if is_alpha else image.convert(image.mode[:-1])
    return _Flat(_on_white(image), orientation, profile)


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _scaled(values: NDArray, span: Range | None) -> NDArray[np.uint8]:
    return eight_bits(values, span or range_for([span_of(values)]))


def _from_bands(read: bands.Bands, span: Range | None) -> Image.Image:
    colour = read.colour if read.colour.dtype == np.uint8 else _scaled(read.colour, span)
    image = Image.fromarray(255 - colour if read.inverted else colour)
    if read.alpha is not None:
        image.putalpha(Image.fromarray(read.alpha))
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # Dropping alpha would show whatever colour hides under it, often black on black.
        white, grey = Image.new("RGBA", image.size, "white"), image.mode in ("L", "LA")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("L" if grey else "RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")
