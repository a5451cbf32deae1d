"""DICOM, as a viewer first shows it. Only the fields that describe pixels are looked at.

The libraries' errors quote headers, which name patients, so none of their text is passed on.
"""

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels import apply_color_lut, as_pixel_options, get_decoder
from pydicom.pixels.decoders.base import Decoder

from pipeline.pictures.bands import Bands, Header, Traits
from pipeline.pictures.depth import eight_bits
from pipeline.pictures.formats import MAX_FILE_BYTES, BadImageError, check_size, several_frames
from pipeline.pictures.quiet import quietly

PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
JPEGS = uid.JPEGTransferSyntaxes + uid.JPEGLSTransferSyntaxes + uid.JPEG2000TransferSyntaxes
# By (implicit VR, little endian), for files that do not name theirs.
SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

Window = Callable[[NDArray], NDArray[np.uint8]]


@contextmanager
def _private() -> Iterator[None]:
    try:
        with quietly():
            yield
    except BadImageError, MemoryError:
        raise
    except Exception:
        raise BadImageError("a DICOM file that is truncated or damaged") from None


@_private()
def dicom_header(content: bytes) -> Header:
    _check_inflated(content)
    scan = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in scan or not any(name in scan for name in PIXELS):
        raise BadImageError(
            "a DICOM file with no picture in it: a report, a plan, or a scan that is cut short"
        )
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise several_frames()
    pixels = scan.Rows * scan.Columns
    check_size(pixels, pixels * scan.SamplesPerPixel * scan.BitsAllocated // 8)
    if not scan.PhotometricInterpretation.startswith("MONOCHROME"):
        return Header(Traits(), partial(_colour, scan))
    window, deep = _window(scan), _is_deep(scan)
    traits = Traits(deep=deep and window is None, windowed=deep and window is not None)
    return Header(traits, partial(_grey, scan, window, deep))


def _check_inflated(content: bytes) -> None:
    """pydicom inflates a deflated file whole, whatever its size."""
    if content[128:136] == b"DICM\x02\0\0\0":
        end = 144 + int.from_bytes(content[140:144], "little")  # of the file's own header
        if uid.DeflatedExplicitVRLittleEndian.encode() in content[:end]:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            check_size(0, len(inflater.decompress(content[end:], MAX_FILE_BYTES + 1)))


@_private()
def _grey(scan: Any, window: Window | None, deep: bool) -> Bands:
    values, fields = _stored(scan), _group(scan, "PixelValueTransformationSequence")
    if fields.get("ModalityLUTSequence"):
        table = fields.ModalityLUTSequence[0]
        values = _looked_up(values, _levels(table), table.LUTDescriptor[1])
    elif (rescale := _rescale(fields)) != (1, 0):
        values = values * rescale[0] + rescale[1]
    # Files of MONOCHROME1 often say INVERSE too, of the same one inversion.
    inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    inverted |= scan.get("PresentationLUTShape") == "INVERSE"
    if deep:
        return Bands(values.astype(np.float32), inverted=inverted, window=window)
    shown = window(values) if window else eight_bits(values, (0, 2**scan.BitsStored - 1))
    return Bands(shown, inverted=inverted)


@_private()
def _colour(scan: Any) -> Bands:
    """Colour is made for display, so it spans its bits whatever the store's range."""
    values, top = _stored(scan), 2**scan.BitsStored - 1
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        palette = apply_color_lut(np.arange(top + 1), scan)[:, :3]
        values, top = palette[values], 255 if palette.max() <= 255 else 65535
    elif not scan.PhotometricInterpretation.startswith(("RGB", "YBR")):
        raise BadImageError("a DICOM file whose colour space is not read; convert it to PNG")
    return Bands(eight_bits(values, (0, top)), profile=scan.get("ICCProfile"))


def _is_deep(scan: Any) -> bool:
    fields = _group(scan, "PixelValueTransformationSequence")
    plain = "PixelData" in scan and scan.BitsStored <= 8 and not scan.PixelRepresentation
    return not plain or _rescale(fields) != (1, 0) or bool(fields.get("ModalityLUTSequence"))


def _group(scan: Any, name: str) -> Any:
    """Where a set of fields is. The enhanced kinds of file keep them in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if scan.get(groups) and (found := scan.get(groups)[0].get(name)):
            return found[0]
    return scan


def _first(fields: Any, name: str) -> float | None:
    element = fields[name] if name in fields else None  # `get` would give the value
    if element is None or not element.VM:
        return None
    return float(element.value[0] if element.VM > 1 else element.value)


def _rescale(fields: Any) -> tuple[float, float]:
    return _first(fields, "RescaleSlope") or 1, _first(fields, "RescaleIntercept") or 0


def _window(scan: Any) -> Window | None:
    """The file's first VOI table or else its first window, by part 3, C.11.2 of the standard."""
    fields = _group(scan, "FrameVOILUTSequence")
    if fields.get("VOILUTSequence"):
        table = fields.VOILUTSequence[0]
        levels = eight_bits(_levels(table), (0, 2 ** table.LUTDescriptor[2] - 1))
        return partial(_looked_up, levels=levels, first=table.LUTDescriptor[1])
    centre, width = _first(fields, "WindowCenter"), _first(fields, "WindowWidth")
    if centre is None or width is None or not width > 0:
        return None
    function, low = fields.get("VOILUTFunction"), centre - width / 2
    if function == "SIGMOID":
        return lambda values: eight_bits(np.tanh(2 * (values - centre) / width), (-1, 1))
    exact = function == "LINEAR_EXACT" or width <= 1
    return partial(eight_bits, span=(low, low + width - (0 if exact else 1)))


def _levels(table: Any) -> NDArray:
    count, data = table.LUTDescriptor[0] or 1 << 16, table.LUTData
    if not isinstance(data, bytes):
        return np.array(data, ndmin=1)[:count]
    order = "<" if table.original_encoding[1] else ">"
    return np.frombuffer(data, f"{order}u2" if len(data) >= 2 * count else "u1")[:count]


def _looked_up(values: NDArray, levels: NDArray, first: int) -> NDArray:
    """pydicom's own look-up wraps around in a table of 8 bits with more than 256 entries."""
    return levels[np.rint(values.astype(np.float32) - first).clip(0, len(levels) - 1).astype(int)]


def _stored(scan: Any) -> NDArray:
    """The one frame, with YBR as RGB."""
    syntax = scan.file_meta.get("TransferSyntaxUID") or SYNTAXES[scan.original_encoding]
    scan.file_meta.TransferSyntaxUID = syntax
    if syntax not in (*JPEGS, uid.RLELossless, *uid.UncompressedTransferSyntaxes):
        raise BadImageError("a DICOM file whose compression is not read; convert it to PNG")
    decoder = _jpeg_decoder(syntax) if syntax in JPEGS else get_decoder(syntax)
    values, _ = decoder.as_array(scan, **as_pixel_options(scan))
    if values.ndim > (3 if scan.SamplesPerPixel > 1 else 2):  # more than the header admits to
        raise several_frames()
    return values


@cache
def _jpeg_decoder(syntax: uid.UID) -> Decoder:
    """On imagecodecs alone, so that pixels do not depend on which plugins are installed."""
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    """This and `decode_frame` are pydicom's interface for a plugin."""
    return True


def decode_frame(frame: bytes, runner: Any) -> bytes:
    shape = (runner.rows, runner.columns, runner.samples_per_pixel)
    room = bytearray(4 * int(np.prod(shape)))  # a frame that claims to be larger is refused
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(frame, out=room)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame, out=room)
    else:  # the header knows the colour space, and pydicom converts it
        ybr = runner.photometric_interpretation.startswith("YBR")
        space = None if shape[2] == 1 else "YCbCr" if ybr else "RGB"
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space, out=room)
    runner.set_option("planar_configuration", 0)
    return values.reshape(shape).astype(runner.pixel_dtype).tobytes()
