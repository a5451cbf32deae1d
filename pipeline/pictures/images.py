"""From a picture's bytes to the pixels that an encoder sees. `extract` and `ask` share this."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from pipeline.pictures import bands, formats, legacy_depth
from pipeline.pictures.bands import Bands, Header, Traits
from pipeline.pictures.colour import changes_colours, in_srgb
from pipeline.pictures.depth import eight_bits, range_for, span_of
from pipeline.pictures.formats import BadImageError
from pipeline.pictures.spec import PIXEL_RULES, PixelSpec
from pipeline.system.console import say

# Above this, a picture is shrunk before it is turned and its colours are converted.
LARGE_PIXELS = 2_000_000
# Named, so that no file reaches a decoder that starts another program, as PostScript's does.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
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
# Pillow refuses a colour profile or a comment past 1 MiB, and slide scanners write larger ones.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class _Flat(NamedTuple):
    """An opaque picture of 8 bits, and what is still to be done to it."""

    image: Image.Image  # RGB, grey or CMYK
    orientation: int
    profile: bytes | None

    def finished(self) -> Image.Image:
        image = in_srgb(self.image, self.profile)
        return image.transpose(TURNS[self.orientation]) if self.orientation in TURNS else image


def pixels_of(content: bytes | Image.Image, spec: PixelSpec) -> NDArray[np.uint8]:
    """What the encoder sees: the whole picture, uncropped, as (size, size, 3) bytes."""
    shape, resampling = (spec.size, spec.size), Image.Resampling[spec.resampling.upper()]
    with _reasons():
        flat = _flat(content, spec, spec.size if spec.decode == "reduced" else 0)
        if spec.pixel_rules > 1 and flat.image.width * flat.image.height > LARGE_PIXELS:
            return np.asarray(flat._replace(image=flat.image.resize(shape, resampling)).finished())
        return np.asarray(flat.finished().resize(shape, resampling))


def picture_of(content: bytes | Image.Image, spec: PixelSpec | None = None) -> Image.Image:
    """The picture at its own size, upright and in 8-bit RGB, by the spec's rules.

    Where no spec gives a range, a deep picture is scaled as a store of it alone would be.
    """
    with _reasons():
        picture = _flat(content, spec, 0).finished().copy()
    picture.info = {}  # or it would be turned and converted again
    return picture


def traits_of(content: bytes, rules: int = PIXEL_RULES) -> Traits:
    """Reads only the header."""
    with suppress(BadImageError), _reasons():
        if header := _header(content, rules):
            return header.traits
        image = _open(content)
        mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
        managed = changes_colours(image.info.get("icc_profile"), mode)
        return Traits(_has_deep_mode(image), managed=managed)
    return Traits()


def deep_values(content: bytes, rules: int = PIXEL_RULES) -> NDArray:
    """The values of a deep picture."""
    with _reasons():
        header = _header(content, rules)
        return header.read().colour if header else np.asarray(_open(content))


@contextmanager
def _reasons() -> Iterator[None]:
    try:
        yield
    except BadImageError, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise formats.too_large() from None
    except UnidentifiedImageError:
        raise BadImageError(
            "cannot be decoded: damaged, or an unsupported format; convert it to JPEG or PNG"
        ) from None
    except Exception as error:  # the decoders raise many kinds on damaged files
        raise BadImageError(f"truncated or damaged ({error})") from error


def _open(content: bytes) -> Image.Image:
    if not content:
        raise BadImageError("the file is empty")
    if formats.HEIC.match(content):
        image = _open_heic(content)
    else:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    formats.check_size(image.width * image.height)
    return image


def _open_heic(content: bytes) -> Image.Image:
    try:
        from pi_heif import HeifImageFile
    except ImportError:
        raise BadImageError(
            "HEIC, which needs a further library; run `pip install pi-heif`"
        ) from None
    return HeifImageFile(io.BytesIO(content))


def _header(content: bytes, rules: int) -> Header | None:
    """None for a picture that Pillow reads."""
    if formats.DICOM.match(content):  # first, since its preamble may be a TIFF's header
        from pipeline.pictures.dicom import dicom_header

        return dicom_header(content)
    if formats.TIFF.match(content):
        from pipeline.pictures.tiff import tiff_header

        return tiff_header(content, rules)
    if content.startswith(b"\x89PNG") and rules > 1:
        return bands.png_header(content)
    return bands.ppm_header(content) if rules > 2 else None


def _check_frames(content: bytes, image: Image.Image | None, rules: int) -> None:
    """Refuse an animation or a burst. The readers of TIFF, DICOM and PPM know their own."""
    if formats.DICOM.match(content):
        return
    if formats.TIFF.match(content):
        from pipeline.pictures.tiff import has_several

        several = rules < 3 and has_several(content)
    else:
        several = _is_animated(image or _open(content))
    if several and (rules > 2 or formats.HEIC.match(content)):
        raise formats.several_frames()
    if several:
        _warn_of_first_frames()


def _is_animated(image: Image.Image) -> bool:
    """A JPEG's further pictures are its previews and gain maps."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


@cache
def _warn_of_first_frames() -> None:
    say(
        "Warning: only the first frame or page of a file is used, as in the release that began "
        "these features. A new store, and a run trained on it, reads all channels and names stacks."
    )


def _flat(content: bytes | Image.Image, spec: PixelSpec | None, least_side: int) -> _Flat:
    """Given `least_side`, a JPEG is decoded at a half, a quarter or an eighth, if as much stays."""
    rules = spec.pixel_rules if spec else PIXEL_RULES
    if isinstance(content, Image.Image):
        image = content
        if _is_animated(image) and not image.tell() and rules > 2:
            raise BadImageError("it has several frames; give its file, or the frame's `.copy()`")
    elif header := _header(content, rules):
        _check_frames(content, None, rules)
        read = header.read()
        return _Flat(_on_white(_from_bands(read, spec)), read.orientation, read.profile)
    else:
        _check_frames(content, image := _open(content), rules)
        if least_side:
            image.draft(None, (least_side, least_side))
        image = legacy_depth.load(image, content) if rules == 1 else image
    image.load()  # before the orientation is read: Pillow turns a TIFF as it loads it
    orientation = bands.orientation_of(image)
    profile = image.info.get("icc_profile") if rules > 1 else None
    if _has_deep_mode(image):
        image = Image.fromarray(_scaled(np.asarray(image), spec))
    elif rules > 1 and image.format == "TIFF" and image.mode in ("RGBA", "LA"):
        is_alpha = bands.is_transparency(np.asarray(image.getchannel("A")))
        image = image if is_alpha else image.convert(image.mode[:-1])
    return _Flat(_on_white(image), orientation, profile)


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _scaled(values: NDArray, spec: PixelSpec | None) -> NDArray[np.uint8]:
    if spec and spec.pixel_rules == 1:
        return legacy_depth.eight_bits(values)
    return eight_bits(values, (spec and spec.range) or range_for([span_of(values)]))


def _from_bands(read: Bands, spec: PixelSpec | None) -> Image.Image:
    colour = read.colour
    if read.window and not (spec and spec.window == "range"):
        colour = read.window(colour)
    elif colour.dtype != np.uint8:
        colour = _scaled(colour, spec)
    colour = 255 - colour if read.inverted else colour
    if colour.shape[2:] == (4,):
        return Image.frombytes("CMYK", colour.shape[1::-1], colour.tobytes())
    image = Image.fromarray(colour)
    if read.alpha is not None:
        image.putalpha(Image.fromarray(read.alpha))
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # Dropping alpha would show whatever colour hides under it, often black on black.
        white, grey = Image.new("RGBA", image.size, "white"), image.mode in ("L", "LA")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("L" if grey else "RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")
