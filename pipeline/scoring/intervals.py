"""Whether a difference between two runs is more than the luck of which images were asked about."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RESAMPLES, SEED = 2000, 0


class Difference(NamedTuple):
    """In points, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def paired_difference(scores: NDArray, reference: NDArray, images: NDArray) -> Difference:
    """Both hold a score from 0 to 1 for each question. Questions on one image rise and fall
    together, so whole images are resampled."""
    _, image_of = np.unique(images, return_inverse=True)
    gaps, counts = np.bincount(image_of, 100 * (scores - reference)), np.bincount(image_of)
    random = np.random.default_rng(SEED)
    draws = (random.integers(len(gaps), size=len(gaps)) for _ in range(RESAMPLES))
    low, high = np.percentile([gaps[d].sum() / counts[d].sum() for d in draws], [2.5, 97.5])
    return Difference(float(gaps.sum() / counts.sum()), float(low), float(high))
