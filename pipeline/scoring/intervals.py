"""How much of a score, or of a difference, is the luck of which images were asked about."""

import statistics
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.questions.table import Split, distinct

RESAMPLES, AT_ONCE, SEED = 2000, 50, 0
Z = 1.959964  # standard deviations that hold 95%


class Difference(NamedTuple):
    """In points, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def paired_difference(
    scores: NDArray, reference: NDArray, images: NDArray, padded_below: int = 0
) -> Difference:
    """Both hold a score from 0 to 1 for each question. Questions on one image rise and fall
    together, so whole images are resampled.

    Fewer images than `padded_below` gain a won and a lost question for the interval. Otherwise
    three wins of three would resample to a certain lead.
    """
    _, image_of = np.unique(images, return_inverse=True)
    gaps, counts = np.bincount(image_of, 100 * (scores - reference)), np.bincount(image_of)
    mean = float(gaps.sum() / counts.sum())
    if len(gaps) < 2:  # one picture cannot show how others would differ
        return Difference(mean, -100.0, 100.0)
    if len(gaps) < padded_below:
        gaps, counts = np.append(gaps, [100, -100]), np.append(counts, [1, 1])
    random = np.random.default_rng(SEED)
    draws = (
        random.integers(len(gaps), size=(AT_ONCE, len(gaps))) for _ in range(RESAMPLES // AT_ONCE)
    )
    low, high = np.percentile([gaps[d].sum(1) / counts[d].sum(1) for d in draws], [2.5, 97.5])
    return Difference(mean, float(low), float(high))


def accuracy_interval(scores: NDArray, units: NDArray) -> list[float]:
    """The 95% interval of the mean score, in points. A unit's questions rise and fall together.

    It is Wilson's, for as many independent questions as would vary this much: so it costs one
    pass, and 20 right answers of 20 are not called certain.
    """
    mean, sizes = float(scores.mean()), np.bincount(units)
    count = worth = float(np.count_nonzero(sizes))
    if count > 1 and np.ptp(scores):
        by_unit = np.square(np.bincount(units, scores - mean)).sum() * count / (count - 1)
        worth = mean * (1 - mean) / max(by_unit / len(scores) ** 2, scores.var() / len(scores))
    doubt = Z**2 / worth
    reach = (doubt * mean * (1 - mean) + doubt**2 / 4) ** 0.5
    return [abs(round(100 * (mean + doubt / 2 + r) / (1 + doubt), 2)) for r in (-reach, reach)]


def over_seeds(accuracies: list[float]) -> dict[str, Any]:
    """The mean, and the sample standard deviation."""
    mean, spread = statistics.mean(accuracies), statistics.stdev(accuracies)
    return {"accuracies": accuracies, "mean": round(mean, 2), "std": round(spread, 2)}


def seeds_in_words(seeds: dict[str, Any]) -> str:
    each = ", ".join(f"{accuracy:.2f}" for accuracy in seeds["accuracies"])
    count, spread = len(seeds["accuracies"]), f"{seeds['mean']:.2f} ± {seeds['std']:.2f}"
    return f"{spread}: the mean and standard deviation of {count} seeds ({each})"


def units_of(split: Split) -> NDArray:
    """For each question, a number for its group, or else for its picture's name."""
    groups, group_of = distinct(split.table["group"])
    alone = np.array([not group for group in groups])[group_of]
    return np.where(alone, len(groups) + distinct(split.table["image"])[1], group_of)
