"""Line charts, as coordinates for the page's SVG. The browser draws the text, in any script."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Points = Sequence[tuple[float, float]]
LEFT, RIGHT, TOP, BOTTOM = 48, 408, 12, 208  # of the plot, in a view of 420 × 250


def _ticks(values: Sequence[float], least_step: float) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * at for at in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def chart(lines: Mapping[str, Points], x_title: str, y_title: str) -> dict[str, Any] | None:
    """None if there is nothing to draw."""
    lines = {name: [p for p in line if math.isfinite(p[1])] for name, line in lines.items()}
    if not (points := [point for line in lines.values() for point in line]):
        return None
    xs, ys = _ticks([x for x, _ in points], 1), _ticks([y for _, y in points], 0.01)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def up(y: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    return {
        "box": (LEFT, RIGHT, TOP, BOTTOM),
        "x": (x_title, [(across(x), f"{x:g}") for x in xs]),
        "y": (y_title, [(up(y), f"{y:g}") for y in ys]),
        "lines": {name: [(across(x), up(y)) for x, y in line] for name, line in lines.items()},
    }
