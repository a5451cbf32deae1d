"""Whether confidence means what it says, and what a threshold on it buys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 10
THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def _bin_of(confidence: NDArray) -> NDArray:
    return np.minimum(BINS - 1, (confidence.astype(float) * BINS).astype(int))


def calibration_error(confidence: NDArray, scores: NDArray) -> float:
    """The mean gap between confidence and score, over ten bins of equal width. From 0 to 1."""
    gaps = np.bincount(_bin_of(confidence), scores - confidence)
    return round(float(np.abs(gaps).sum() / len(scores)), 4)


def reliability(confidence: NDArray, scores: NDArray) -> list[tuple[str, int, float, float]]:
    """For each bin that has any: its name, questions, mean confidence and accuracy."""
    bins, width = _bin_of(confidence), 100 // BINS
    return [
        (
            f"{width * at}% to {width * (at + 1)}%",
            int(inside.sum()),
            100 * float(confidence[inside].mean()),
            100 * float(scores[inside].mean()),
        )
        for at in np.unique(bins)
        for inside in [bins == at]
    ]


def coverage(confidence: NDArray, scores: NDArray) -> list[dict[str, Any]]:
    """What `--min-confidence` would leave answered, and how well. In percent."""
    return [
        {
            "min_confidence": least,
            "questions": int(kept.sum()),
            "coverage": round(100 * float(kept.mean()), 2),
            "accuracy": round(100 * float(scores[kept].mean()), 2),
        }
        for least in THRESHOLDS
        if (kept := confidence.astype(float) >= least).any()
    ]
