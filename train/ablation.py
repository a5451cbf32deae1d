"""Training each variant with each seed, and comparing them."""

import csv
import hashlib
import io
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pipeline.errors import PipelineError
from pipeline.questions.table import distinct
from pipeline.runs.evaluation import evaluate_run
from pipeline.runs.folder import Run
from pipeline.scoring.accuracy import question_scores, summarize
from pipeline.scoring.intervals import Difference, paired_difference
from pipeline.system.console import say
from pipeline.system.files import replacing, write_bytes
from pipeline.training.distributed import Ranks
from pipeline.training.train import train_run
from train.variants import Variant

Row = dict[str, Any]


def run_table(
    variants: list[Variant],
    shared: dict[str, Any],
    seeds: range,
    folder: Path,
    split: str,
    data: Path | None,
    features: str | None,
    ranks: Ranks,
) -> list[Row]:
    """Each run is an ordinary run, so a repeated command continues where it stopped."""
    rule, rows, reference = shared.get("rule", "2021"), [], None
    for variant in variants:
        accuracies, scores = [], []
        for seed in seeds:
            say(f"\n{variant.name}, seed {seed}")
            path = folder / _folder_name(variant.name) / f"seed-{seed}"
            train_run(path, shared | variant.changes | {"seed": seed}, data, features, ranks)
            done = evaluate_run(Run(path), split, data, features, ranks.device)
            if done.trained_on == len(done.split):
                raise PipelineError(f"'{split}' was trained on. Compare on another --split.")
            accuracies.append(summarize(done.split, done.answers, rule)["overall"])
            scores.append(question_scores(done.split, done.answers, rule))
        row = {
            "variant": variant.name,
            "mean": statistics.mean(accuracies),
            "std": statistics.stdev(accuracies) if len(seeds) > 1 else None,
            "published": variant.published,
            "accuracies": accuracies,
            "difference": None,
            "low": None,
            "high": None,
        }
        if reference is None:
            reference = np.mean(scores, 0)
        else:
            images = distinct(done.split.table["image"])[1]
            gap = paired_difference(np.mean(scores, 0), reference, images)
            row |= {"difference": gap.mean, "low": gap.low, "high": gap.high}
        rows.append(row)
    return rows


def _folder_name(name: str) -> str:
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,60}", name):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]  # names that differ keep their own
    return f"{re.sub(r'[^a-z0-9]+', '_', name.lower())[:50]}.{digest}"


def as_table(rows: list[Row]) -> str:
    width = max(len("variant"), *(len(row["variant"]) for row in rows)) + 2
    lines = [f"{'variant':<{width}}{'measured':<16}{'difference [95% interval]':<28}published"]
    for row in rows:
        measured = f"{row['mean']:.2f}" + ("" if row["std"] is None else f" ± {row['std']:.2f}")
        gap = "" if row["low"] is None else Difference(row["difference"], row["low"], row["high"])
        published = "" if row["published"] is None else row["published"]
        lines.append(f"{row['variant']:<{width}}{measured:<16}{gap!s:<28}{published}")
    return "\n".join(lines)


def write_csv(path: Path, rows: list[Row]) -> None:
    text, numbers = io.StringIO(), ("mean", "std", "difference", "low", "high", "published")
    writer = csv.writer(text)
    writer.writerow(["variant", *numbers])
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        name = re.sub(r"^(?=\s*[=+\-@])", "'", row["variant"])
        writer.writerow([name, *("" if row[key] is None else f"{row[key]:.2f}" for key in numbers)])
    write_bytes(path, text.getvalue().encode())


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
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
