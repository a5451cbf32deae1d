"""`ask --plot`: what the answer rests on, where the model looked, and which words it weighed."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from pipeline.errors import PipelineError
from pipeline.report.fonts import Fonts
from pipeline.report.heat import STOPS, Heat
from pipeline.system.console import escaped
from pipeline.system.outputs import check_output, writing

if TYPE_CHECKING:
    from pipeline.inference.explanation import Explanation

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
SUBJECT, LONGEST_SIDE = "a plot", 900
EVIDENCE = "What the answer rests on"
COLOURS = LinearSegmentedColormap.from_list("heat", np.array(STOPS)[:, :3] / 255)


def draw(path: Path, picture: Image.Image, explained: Explanation) -> None:
    if (kind := path.suffix.lower()[1:]) not in FORMATS:
        raise PipelineError(f"A plot's file name must end in one of: {', '.join(FORMATS)}.")
    check_output(path, SUBJECT, "--plot")
    picture = picture.copy()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    best = explained.answers[0]
    doubts = [f"unfamiliar {kind}" for kind in explained.unfamiliar]
    doubts += ["not calibrated"] * (not explained.calibrated)
    figures = ", ".join([explained.figure(best), *doubts])
    title = escaped(f"{explained.question} → {best.answer[:200]} ({figures})", one_line=True)
    fonts = Fonts([title, *explained.words])
    with rc_context({"font.family": fonts.families, "text.usetex": False}):
        figure = _figure(picture, explained, fonts)
        figure.suptitle(fonts.drawable(title).replace("$", r"\$"), fontsize=14, wrap=True)
        with writing(path, SUBJECT) as partial, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Matplotlib currently")  # of scripts it shapes ill
            figure.savefig(partial, format=kind, dpi=100)


def _figure(picture: Image.Image, explained: Explanation, fonts: Fonts) -> Figure:
    heats = {}
    if explained.evidence is not None:
        heats[EVIDENCE] = Heat.of_drops(explained.evidence)
    maps = {"Attention": explained.attention, "Related to the marked region": explained.related}
    for title, weights in maps.items():
        if weights is not None and not explained.is_sum:
            heats[title] = Heat.of(weights)
    heights = [min(6, max(1.2, 3.6 * picture.height / picture.width)) + 0.6]
    if explained.word_weights:
        heights.append(0.5 + 0.3 * len(explained.word_weights))
    figure = Figure(figsize=(11, sum(heights) + 1), layout="constrained")
    grid = figure.add_gridspec(len(heights), 1 + len(heats), height_ratios=heights)
    figure.add_subplot(grid[0, 0], title="Picture", xticks=[], yticks=[]).imshow(picture)
    for column, (title, heat) in enumerate(heats.items(), 1):
        axes = figure.add_subplot(grid[0, column], title=title, xticks=[], yticks=[])
        axes.imshow(heat.over(picture))
        scale = ScalarMappable(Normalize(0, heat.top), COLOURS)
        unit = "probability lost if covered" if title == EVIDENCE else "× an even share"
        figure.colorbar(scale, ax=axes, location="bottom", shrink=0.8, label=unit)
        if title != EVIDENCE and explained.attention is not None:
            rows, columns = explained.attention.shape
            y, x = divmod(int(explained.attention.argmax()), columns)
            centre = (x + 0.5) * picture.width / columns, (y + 0.5) * picture.height / rows
            axes.plot(*centre, "w+", markersize=12, markeredgewidth=2)
    if explained.word_weights:
        words = [fonts.drawable(word[:40]) for word in explained.words]
        _draw_words(figure.add_subplot(grid[1, :]), words, explained.word_weights)
    return figure


def _draw_words(axes: Axes, words: list[str], weights: dict[str, NDArray]) -> None:
    axes.imshow(np.stack(list(weights.values())), cmap="Blues", vmin=0, aspect="auto")
    axes.set_title("Weight on each word")
    tilt = 90 if len(words) > 16 else 0
    axes.set_xticks(range(len(words)), words, rotation=tilt, parse_math=False)
    axes.set_yticks(range(len(weights)), [f"scale {scale}" for scale in weights])
