"""From an image file to the pixels that the backbone sees. `extract` and `ask` share this."""

import hashlib
import io
import stat
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline.encoders.spec import Extraction

MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 1 << 30
# Named, so that no file reaches a decoder that starts another program, as PostScript's does.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules


class BadImageError(Exception):
    """The reason why a file cannot be used as an image."""


def read_image(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImageError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise BadImageError(f"larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        reason = "a broken link" if path.is_symlink() and not path.exists() else error.strerror
        raise BadImageError(f"cannot be read ({reason})") from error


def content_key(content: bytes) -> str:
    """What a store keys its rows by."""
    return hashlib.sha256(content).hexdigest()[:32]


def pixels_of(content: bytes | Image.Image, spec: Extraction, _: object = None) -> NDArray:
    """What the encoder sees: the whole picture, uncropped, as (size, size, 3) bytes."""
    if isinstance(spec, int):  # until the predictor passes a spec
        return resized(picture_of(content), spec)
    if isinstance(content, bytes) and spec.decode == "reduced":
        return resized(decode(content, spec.size), spec.size)
    return resized(picture_of(content, spec), spec.size)


def picture_of(content: bytes | Image.Image, spec: Extraction | None = None) -> Image.Image:
    return decode(content) if isinstance(content, bytes) else upright_rgb(content)


def decode(content: bytes, least_side: int = 0) -> Image.Image:
    """Return the file's picture, upright, in 8-bit RGB.

    Given `least_side`, a JPEG is decoded at a half, a quarter or an eighth, if that leaves as much.
    """
    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"
    if not content:
        raise BadImageError("the file is empty")
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImageError(f"{image.width}×{image.height} is {too_large}")
        if least_side:
            image.draft(None, (least_side, least_side))
        return upright_rgb(_load(image, content))
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(too_large) from None
    except UnidentifiedImageError:
        raise BadImageError(
            "cannot be decoded: damaged, or an unsupported format; convert it to JPEG or PNG"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise BadImageError(f"truncated or damaged ({error})") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(0x0112, 1) != 1:  # orientation; asked first, to save a copy
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        # Dropping alpha would show whatever colour hides under it, often black on black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """The whole picture, uncropped, as (size, size, 3)."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _load(image: Image.Image, content: bytes) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which is near black for 12-bit data."""
    tiles = list(getattr(image, "tile", ()))
    layouts = [tile.args[0] if isinstance(tile.args, tuple) else tile.args for tile in tiles]
    image.load()
    swapped = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    if not layouts or layouts[0] not in swapped or np.asarray(image).max() >= 16:
        return image
    low, other = Image.open(io.BytesIO(content), formats=FORMATS), swapped[layouts[0]]
    low.tile = [
        tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
        for tile in tiles
    ]
    whole = Image.fromarray(_eight_bits(np.asarray(image, np.uint16) << 8 | np.asarray(low)))
    whole.info = low.info
    return whole


def _eight_bits(values: NDArray) -> NDArray[np.uint8]:
    """Scale by the narrowest usual range that holds the values; else stretch their own range."""
    floating = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    tops = [top for top in (1, 255, 4095, 65535)[0 if floating else 1 :] if high <= top]
    if low >= 0 and tops:
        low, high = 0, tops[0]
    return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
