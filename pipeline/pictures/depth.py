"""Deep pictures (16-bit, signed or floating point) and the range that brings them to 8 bits."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.pictures.spec import Range

USUAL_TOPS = (1, 255, 1023, 4095, 16383, 65535)
MOST_VALUES = 1 << 18  # looked at in one picture
OUTLIERS = 0.001  # the share of a picture's values that is passed over at each end
ODD_PICTURES = 0.02  # and the share of pictures


def eight_bits(values: NDArray, span: Range) -> NDArray[np.uint8]:
    """Values outside the range are clipped, and NaN is black."""
    low, high = span
    scaled = values.astype(np.promote_types(values.dtype, np.float32))
    np.nan_to_num(scaled, copy=False, nan=low).clip(low, high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.rint(scaled, out=scaled).clip(0, 255).astype(np.uint8)


def span_of(values: NDArray) -> Range | None:
    """Where one picture's values lie, hot pixels and padding apart. None if it has no number."""
    step = math.ceil(math.sqrt(values.size / MOST_VALUES))
    sample = values[::step, ::step].astype(np.float64)
    ordered = np.sort(sample[np.isfinite(sample)])
    if not len(ordered):
        return None
    # Padding, such as -32768 around a scan, is one value far beyond a spread of others.
    inner = ordered[(ordered > ordered[0]) & (ordered < ordered[-1])]
    if np.count_nonzero(np.diff(inner)) >= 16:
        low, high = _trimmed(inner)
        gap = (high - low) / 4
        ordered = ordered[(ordered >= low - gap) & (ordered <= high + gap)]
    return _trimmed(ordered)


def range_for(spans: Sequence[Range | None]) -> Range:
    """One range for pictures with these spans.

    A usual one is preferred where they fill half of it, so that like sets get the same.
    """
    lows, highs = zip(*([span for span in spans if span] or [(0.0, 1.0)]), strict=True)
    low = float(np.quantile(lows, ODD_PICTURES, method="lower"))
    high = float(np.quantile(highs, 1 - ODD_PICTURES, method="higher"))
    for top in USUAL_TOPS:
        if low >= -0.02 * top and high <= 1.02 * top and (high - low >= top / 2 or low == high):
            return 0.0, float(top)
    if low == high:
        return low - abs(low), high + abs(high)
    digits = 3 - math.floor(math.log10(high - low))  # so that it is short enough to type
    return round(low, digits), round(high, digits)


def fits(span: Range | None, whole: Range) -> bool:
    """Whether a picture keeps its contrast: it is neither clipped away nor left a few levels."""
    if span is None or span[0] == span[1]:
        return True
    shared = min(span[1], whole[1]) - max(span[0], whole[0])
    return shared >= max((span[1] - span[0]) / 4, (whole[1] - whole[0]) / 64)


def _trimmed(ordered: NDArray) -> Range:
    count = min(max(3, int(len(ordered) * OUTLIERS)), len(ordered) // 16)  # a pixel has 3 values
    return float(ordered[count]), float(ordered[-1 - count])
