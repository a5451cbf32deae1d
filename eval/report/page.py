"""Rendering a report as one HTML file that loads nothing from anywhere."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pipeline.scoring.accuracy import rule_in_words
from pipeline.system.files import write_bytes


def write_page(path: Path, analysis: dict[str, Any], runs: list[dict[str, Any]]) -> None:
    # Autoescaping keeps every question, answer and file name text. The page's script only reads.
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        **analysis, runs=runs, curves=_curves(runs), rule=rule_in_words(analysis["summary"]["rule"])
    )
    write_bytes(path, page.encode(errors="replace"))


def _curves(runs: list[dict[str, Any]]) -> str:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    titles = {"loss": "Training loss", "val_accuracy": "Validation accuracy"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for run in runs:
            points = [(e["epoch"], e[key]) for e in run["history"] if e[key] is not None]
            label = " " + run["run"].replace("$", r"\$")  # a leading _ would hide the label
            axes.plot([x for x, _ in points], [y for _, y in points], marker=".", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        axes.legend()
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    return base64.b64encode(file.getvalue()).decode()
