"""`ask --plot`: where the model looked, and which words it weighed."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from pipeline.errors import PipelineError
from pipeline.system.files import replacing

if TYPE_CHECKING:
    from pipeline.runs.explanation import Explanation

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
LONGEST_SIDE = 900


def spotlight(picture: Image.Image, weights: NDArray) -> Image.Image:
    """Darken the picture where the weights are low. The map covers it whole, as the ResNet did."""
    light = Image.fromarray((weights / weights.max()).astype(np.float32))
    gain = 0.25 + 0.75 * np.asarray(light.resize(picture.size, Image.Resampling.BILINEAR))
    return Image.fromarray((np.asarray(picture) * gain[..., None]).astype(np.uint8))


def draw(path: Path, picture: Image.Image, explained: "Explanation") -> None:
    if path.suffix.lower()[1:] not in FORMATS:
        raise PipelineError(f"A plot's file name must end in one of: {', '.join(FORMATS)}.")
    picture = picture.copy()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    maps = {"Attention": explained.attention, "Related to the marked region": explained.related}
    panels = {"Picture": picture}
    panels |= {title: spotlight(picture, map_) for title, map_ in maps.items() if map_ is not None}
    heights = [min(6, max(1.2, 3.6 * picture.height / picture.width))]
    if explained.word_weights:
        heights.append(0.5 + 0.3 * len(explained.word_weights))
    figure = Figure(figsize=(11, sum(heights) + 1), layout="constrained")
    best = explained.answers[0]
    title = f"{explained.question}   →   {best.answer} ({best.probability:.0%})"
    figure.suptitle(title.replace("$", r"\$"), fontsize=14, wrap=True)
    grid = figure.add_gridspec(len(heights), len(panels), height_ratios=heights)
    for column, (title, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[0, column], title=title, xticks=[], yticks=[])
        axes.imshow(panel)
        if column and explained.attention is not None:
            rows, columns = explained.attention.shape
            y, x = divmod(int(explained.attention.argmax()), columns)
            centre = (x + 0.5) * panel.width / columns, (y + 0.5) * panel.height / rows
            axes.plot(*centre, "w+", markersize=12, markeredgewidth=2)
    if explained.word_weights:
        _draw_words(figure.add_subplot(grid[1, :]), explained.words, explained.word_weights)
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # scripts without a font
        figure.savefig(partial, format=path.suffix.lower()[1:], dpi=100)


def _draw_words(axes: Axes, words: list[str], weights: dict[str, NDArray]) -> None:
    axes.imshow(np.stack(list(weights.values())), cmap="Blues", vmin=0, aspect="auto")
    axes.set_title("Weight on each word")
    tilt = 90 if len(words) > 16 else 0
    axes.set_xticks(range(len(words)), words, rotation=tilt, parse_math=False)
    axes.set_yticks(range(len(weights)), [f"scale {scale}" for scale in weights])
