"""Rendering a report as one HTML file that loads nothing from anywhere."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import jinja2

from pipeline.inference.card import suggested_threshold
from pipeline.inference.details import details_of
from pipeline.inference.disputes import as_content
from pipeline.inference.evaluation import Answered
from pipeline.report.analysis import Confusion
from pipeline.report.charts import chart
from pipeline.report.confidence import reliability
from pipeline.report.heat import GRADIENT
from pipeline.report.words import data_files
from pipeline.scoring.accuracy import left_out_notes, scored_by
from pipeline.scoring.breakdown import kind_rows
from pipeline.scoring.writers import Content, write_to
from pipeline.settings import flat

TYPES, TEXT, UNZIPPED_ROWS = 200, 200, 50_000  # these keep the page small for a split of any size
ACCURACY, INTERVAL, BOUNDS = "Accuracy, %", "95% interval", ("95% from", "to")


class Table(NamedTuple):
    """A cell that is a list or a tuple is an interval, which takes two columns of the CSV."""

    head: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def as_csv(self) -> str:
        head = [name for title in self.head for name in (BOUNDS if title == INTERVAL else [title])]
        rows = [[part for cell in row for part in _csv_cells(cell)] for row in self.rows]
        rows = [row + [None] * (len(head) - len(row)) for row in rows]
        return _download(Content(head, lambda: iter(rows), None))


def _csv_cells(cell: Any) -> list[Any]:
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [round(one, 2) if isinstance(one, float) else one for one in cells]


def _download(content: Content, name: str = "") -> str:
    """The address of a CSV file that lies in the page. With a `name`, it is zipped under that."""
    write_to(file := io.BytesIO(), ".csv", content)
    kind, whole = "text/csv", file.getvalue()
    if name:  # every system opens a zip file
        with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
            archive.writestr(name, whole)
        kind, whole = "application/zip", file.getvalue()
    return f"data:{kind};base64,{base64.b64encode(whole).decode()}"


def is_earlier_report(path: Path) -> bool:
    """Whether it is the page of a release that kept no list of what it wrote."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1 << 16)
        return b'<b id="overall">' in start and b'name="generator"' not in start
    return False


def render(
    result: dict[str, Any],
    evaluations: Sequence[Answered],
    confusions: Sequence[Confusion],
    cards: list[dict[str, Any]],
    why_no_baseline: str,
) -> str:
    # Autoescaping keeps every question, answer and file name text. The page's script only reads.
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["cut"] = lambda text: text[:TEXT]
    done = evaluations[0]
    tables, is_large = _tables(result, done), len(done.split) > UNZIPPED_ROWS
    pairs = [(expected, answered, len(rows)) for expected, answered, rows in confusions]
    tables["confusions"] = Table(("Expected", "Answered", "Times"), pairs)
    settings = {
        f"{run.path.name}, with weight {weight:g}" if done.run.question_only else "": flat(
            run.manifest.model, run.manifest.recipe, run.manifest.tuning
        )
        for run, weight in zip(done.run.members, done.run.weights, strict=True)
    }
    return templates.get_template("report.html").render(
        {"seeds": None} | result | {"rule": scored_by(result), "notes": left_out_notes(result)},
        tables=tables,
        by_tables=_by_tables(result),
        details=_download(
            details_of(done.data, done.split, done.answers, done.rule, done),
            "details.csv" * is_large,
        ),
        is_large=is_large,
        disputed_csv=_download(as_content(result["disputed"])),
        files=data_files(done),
        pictures=len(done.located.images.keys),
        threshold=suggested_threshold(done.confidence, done.scores),
        charts=_charts(tables, evaluations),
        gallery=cards,
        figure=_figure(done),
        settings=settings,
        gradient=GRADIENT,
        looks=done.run.first.manifest.model.image,
        why_no_baseline=why_no_baseline,
    )


def _figure(done: Answered) -> str:
    return "confidence" if done.model.calibrated else "uncalibrated probability"


def _tables(result: dict[str, Any], done: Answered) -> dict[str, Table]:
    names = {
        "overall": "This model",
        "question_only": "The question alone",
        "commonest": "Always the commonest training answer",
        "other_image": "This model, given wrong pictures",
        "ceiling": "Ceiling: the best of its possible answers",
    }
    if 0 < result["other_image_questions"] < result["questions"]:
        names["other_image"] += f" (a sample of {result['other_image_questions']})"
    scores = [(name, result[key]) for key, name in names.items() if result[key] is not None]
    figure, folds = _figure(done), result["cross_validation"] or {"folds": []}
    tables = {
        "baselines": Table(("Answers from", ACCURACY), scores),
        "comparison": Table(
            ("Run", ACCURACY, "Lead", INTERVAL),
            [(run["run"], run["overall"], *_lead(run["difference"])) for run in result["runs"]],
        ),
        "kinds": Table(("Figure", "Questions", "%", INTERVAL), kind_rows(result)),
        "folds": Table(
            ("Fold", "Questions", ACCURACY),
            [(f"{n}", one["questions"], one["overall"]) for n, one in enumerate(folds["folds"], 1)],
        ),
        "coverage": Table(
            (f"Min. {figure}", "Questions", "Answered, %", ACCURACY),
            [tuple(row.values()) for row in result["coverage"]],
        ),
        "calibration": Table(
            (figure.capitalize(), "Questions", "Mean, %", ACCURACY),
            reliability(done.confidence, done.scores),
        ),
    }
    for key, name in (("perAnswerType", "answer-types"), ("perQuestionType", "question-types")):
        counts = result["counts"][key]
        largest = sorted(counts, key=lambda kind: -counts[kind])[:TYPES]
        rows = [(kind, counts[kind], result[key][kind]) for kind in largest]
        tables[name] = Table(("Type", "Questions", ACCURACY), rows)
    return tables


def _lead(difference: dict[str, float] | None) -> tuple[Any, Any]:
    if difference is None:
        return None, None
    return difference["mean"], (difference["low"], difference["high"])


def _by_tables(result: dict[str, Any]) -> dict[str, Table]:
    """By their titles. Each further run has a table of its own, so that none is too wide."""
    tables = {}
    for column, cells in result.get("by", {}).items():
        rows: list[Any] = [
            (v or "(blank)", c["questions"], c["overall"], c["interval"]) for v, c in cells.items()
        ]
        tables[f"By {column}"] = Table((column, "Questions", ACCURACY, INTERVAL), rows)
        for run in result["runs"][1:]:
            theirs = run["by"][column].items()
            rows = [(v or "(blank)", c["overall"], *_lead(c["difference"])) for v, c in theirs]
            title = f"By {column}: {run['run']} against the first run"
            tables[title] = Table((column, ACCURACY, "Lead", INTERVAL), rows)
    return tables


def _charts(tables: dict[str, Table], evaluations: Sequence[Answered]) -> dict[str, Any]:
    histories = {str(run.path): run.history() for e in evaluations for run in e.run.members}
    curves = {
        key: {
            name: [(epoch["epoch"], epoch[key]) for epoch in history if epoch[key] is not None]
            for name, history in histories.items()
        }
        for key in ("loss", "val_accuracy")
    }
    measured = {"measured": [(row[2], row[3]) for row in tables["calibration"].rows]}
    covered = {"": [(row[2], row[3]) for row in tables["coverage"].rows]}
    ideal = {"ideal": [(0.0, 0.0), (100.0, 100.0)]}
    return {
        "loss": chart(curves["loss"], "Epoch", "Training loss"),
        "val": chart(curves["val_accuracy"], "Epoch", "Validation accuracy, %"),
        "coverage": chart(covered, "Questions answered, %", ACCURACY),
        "calibration": chart(
            measured | ideal, f"{_figure(evaluations[0]).capitalize()}, %", ACCURACY
        ),
    }
