"""TIFF: which of a file's pages are its picture, and the kinds of page that Pillow cannot read."""

import io
import math
from functools import partial
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from pipeline.pictures.bands import Bands, Header, Traits, alpha_of, colour_of, is_transparency
from pipeline.pictures.depth import eight_bits
from pipeline.pictures.formats import MAX_PIXELS, BadImageError, check_size, several_frames
from pipeline.pictures.quiet import quietly

PILLOW_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)  # to ZSTD
JPEGS = (COMPRESSION.OJPEG, COMPRESSION.JPEG)  # which are decoded to RGB
PLAIN = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
SLIDE_EXTRAS = ("thumbnail", "label", "macro", "map", "overview", "probability")
LARGEST_INPUT = 2048  # the most that --size takes
ICC_PROFILE = 34675


@quietly()
def tiff_header(content: bytes, rules: int) -> Header | None:
    """None for a file that Pillow reads."""
    # An OME file may name further files, which are not ours to open.
    file = tifffile.TiffFile(io.BytesIO(content), _multifile=False)
    page = first = file.pages.first
    stack = None
    if rules > 2 or first.imagewidth * first.imagelength > MAX_PIXELS:
        level = _level(_only_series(file))
        page, stack = level.keyframe, _channels(level)
    if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
        raise BadImageError("camera raw, which is not read; convert it to JPEG or PNG")
    check_size(page.imagewidth * page.imagelength, (stack or page).nbytes)
    plain = page.photometric in PLAIN and page.dtype is not None
    wide = page.dtype not in (np.uint8, np.bool_)
    deep = wide and (plain or page.photometric == PHOTOMETRIC.YCBCR)
    usual = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    further = plain and page.samplesperpixel != usual and page.bitspersample >= 8
    differs = stack is not None or page.offset != first.offset
    ours = deep or further or (wide and page.photometric == PHOTOMETRIC.PALETTE)
    # Pillow ignores the predictor under PackBits, and gives the differences between pixels.
    if rules > 2 and page.predictor != 1 and page.compression == COMPRESSION.PACKBITS:
        differs |= not ours
    if not (differs or (rules > 1 and ours)) and page.compression in PILLOW_COMPRESSIONS:
        return None
    surplus = stack.sizes["C"] > 3 if stack else page.samplesperpixel > 4
    traits = Traits(deep, managed=further and not deep, surplus=surplus, needs_rules_3=differs)
    return Header(traits, partial(_read, page, stack))


def has_several(content: bytes) -> bool:
    """Whether the first page is less than the whole."""
    try:
        header = tiff_header(content, 3)
    except BadImageError:
        return True
    return header is not None and header.traits.needs_rules_3


def _only_series(file: Any) -> Any:
    """The largest, if the others are its thumbnails, its masks, or a slide's label."""
    named = file.is_svs or file.is_ndpi or file.is_qpi or file.is_bif or file.is_philips
    series = [
        one
        for one in file.series
        if not ((named or file.is_ome or file.is_scn) and one.name.lower() in SLIDE_EXTRAS)
    ] or file.series
    main = max(series, key=_pixels)
    width, height = main.keyframe.imagewidth, main.keyframe.imagelength
    for page in (one.keyframe for one in series if one is not main):
        scale = page.imagewidth / width
        smaller_copy = scale <= 0.51 and abs(page.imagelength - height * scale) <= 1.5
        if not (page.is_reduced or page.is_mask or smaller_copy):
            raise several_frames()
    return main


def _level(series: Any) -> Any:
    """Of a pyramid past the limit, the smallest level that is still larger than any input."""
    fitting = [level for level in series.levels if _pixels(level) <= MAX_PIXELS]
    if _pixels(series) <= MAX_PIXELS or not fitting:
        return series
    sharp = [level for level in fitting if min(level.keyframe.shaped[2:4]) >= LARGEST_INPUT]
    return min(sharp, key=_pixels) if sharp else max(fitting, key=_pixels)


def _pixels(series: Any) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _channels(series: Any) -> Any:
    """The series if its pages are the channels of one picture, and None if it has one page."""
    page = series.keyframe
    pages = math.prod(series.shape) // math.prod(page.shaped)
    if page.imagedepth > 1 or (
        pages > 1 and (series.sizes.get("C") != pages or page.samplesperpixel > 1)
    ):
        raise several_frames()
    return series if pages > 1 else None


@quietly()
def _read(page: Any, stack: Any) -> Bands:
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise BadImageError("a TIFF whose compression is not read; save it with LZW or Deflate")
    if stack is not None:
        planes = stack.asarray(maxworkers=1).reshape(-1, page.imagelength, page.imagewidth)
        values = np.dstack([*planes[:3], np.zeros_like(planes[0])])[..., :3]  # of two, no blue
    else:  # the shape is (bands in planes, depth, height, width, interleaved bands)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
    colour, alpha = _colour(page, values), None
    kind = page.extrasamples[-1] if page.extrasamples else None
    labelled = kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    if labelled and is_transparency(last := alpha_of(values[..., -1])):
        colour, alpha = _colour(page, values[..., :-1]), last
        if kind == EXTRASAMPLE.ASSOCALPHA:  # premultiplied
            share = np.maximum(alpha, 1) / np.float32(255)
            whole = colour / (share[..., None] if colour.ndim == 3 else share)
            colour = whole.clip(0, 255).round().astype(np.uint8) if colour.itemsize == 1 else whole
    orientation, profile = page.tags.valueof("Orientation", 1), page.tags.valueof(ICC_PROFILE)
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    return Bands(colour, alpha, int(orientation), profile, inverted)


def _colour(page: Any, values: NDArray) -> NDArray:
    if page.photometric == PHOTOMETRIC.PALETTE and values.shape[2] < 3:
        return eight_bits(page.colormap.T, (0, 65535))[values[..., 0].astype(int)]
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return eight_bits(values[..., :4], (0, 2**page.bitspersample - 1))
    ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in JPEGS
    if ycbcr and page.subsampling in (None, (1, 1)) and values.dtype == np.uint8:
        size = values.shape[1::-1]
        return np.asarray(Image.frombytes("YCbCr", size, values[..., :3].tobytes()).convert("RGB"))
    if page.photometric not in (*PLAIN, PHOTOMETRIC.PALETTE) and page.compression not in JPEGS:
        raise BadImageError("a TIFF whose colour space is not read; save it as RGB")
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        return eight_bits(colour_of(values), (0, 2**page.bitspersample - 1))
    return colour_of(values)
