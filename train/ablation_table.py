"""An ablation's rows as text, as CSV and as a plot."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pipeline.scoring.intervals import Difference

Row = dict[str, Any]


def is_earlier_output(path: Path) -> bool:
    """Earlier releases kept no list of what they wrote, but their sheet's header tells."""
    sheet = path.with_suffix(".csv")
    return sheet.is_file() and sheet.read_bytes().startswith(b"variant,mean,std,difference,low,")


def as_table(rows: list[Row]) -> str:
    width = max(len("variant"), *(len(row["variant"]) for row in rows)) + 2
    lines = [f"{'variant':<{width}}{'measured':<16}{'difference [95% interval]':<28}published"]
    for row in rows:
        measured = f"{row['mean']:.2f}" + ("" if row["std"] is None else f" ± {row['std']:.2f}")
        gap = "" if row["low"] is None else Difference(row["difference"], row["low"], row["high"])
        published = "" if row["published"] is None else row["published"]
        lines.append(f"{row['variant']:<{width}}{measured:<16}{gap!s:<28}{published}")
    maps = dict.fromkeys(row["answer_map"] for row in rows if row["answer_map"])
    return "\n".join([*lines, *(f"Answers are merged by {name}." for name in maps)])


def write_csv(path: Path, rows: list[Row]) -> None:
    text, numbers = io.StringIO(), ("mean", "std", "difference", "low", "high", "published")
    writer = csv.writer(text)
    writer.writerow(["variant", *numbers])
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        name = re.sub(r"^(?=\s*[=+\-@])", "'", row["variant"])
        writer.writerow([name, *("" if row[key] is None else f"{row[key]:.2f}" for key in numbers)])
    path.write_bytes(text.getvalue().encode())


def write_plot(path: Path, rows: list[Row]) -> None:
    figure = Figure(figsize=(10, 1.4 + 0.4 * len(rows)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    places = range(len(rows))
    left.errorbar([r["mean"] for r in rows], places, xerr=[r["std"] or 0 for r in rows], fmt="o")
    left.set_yticks(places, [row["variant"] for row in rows], parse_math=False)
    left.invert_yaxis()
    left.set_xlabel("accuracy: mean ± standard deviation over seeds")
    right.axvline(0, color="grey", linewidth=0.8)
    right.set_xlabel("difference from the first row, with its 95% interval")
    for place, row in enumerate(rows[1:], 1):
        right.plot([row["low"], row["high"]], [place] * 2, "C0")
        right.plot(row["difference"], place, "C0o", label="measured")
        if None not in (row["published"], rows[0]["published"]):
            right.plot(row["published"] - rows[0]["published"], place, "C1x", label="published")
    handles, labels = right.get_legend_handles_labels()
    if once := dict(zip(labels, handles, strict=True)):
        right.legend(once.values(), once)
    figure.savefig(path, format="png", dpi=120)
