"""Rendering a report as one HTML file that loads nothing from anywhere."""

import base64
import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from pipeline.inference.evaluation import Evaluation
from pipeline.report.analysis import confusions
from pipeline.report.charts import chart
from pipeline.report.confidence import reliability
from pipeline.report.heat import GRADIENT
from pipeline.scoring.accuracy import left_out_notes, rule_in_words
from pipeline.scoring.results import spreadsheet_text
from pipeline.settings import flat

TYPES, TEXT = 200, 200  # these keep the page small for a split of any size


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def as_csv(self) -> str:
        """The address of a download. Excel reads UTF-8 only after a byte order mark."""
        file = io.StringIO()
        cells = ([_csv_cell(cell) for cell in row] for row in self.rows)
        csv.writer(file).writerows([self.head, *cells])
        content = file.getvalue().encode("utf-8-sig", errors="replace")
        return f"data:text/csv;base64,{base64.b64encode(content).decode()}"


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return spreadsheet_text(cell[:TEXT])
    return round(cell, 2) if isinstance(cell, float) else cell


def is_earlier_report(path: Path) -> bool:
    """Whether it is the page of a release that kept no list of what it wrote."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1 << 16)
        return b'<b id="overall">' in start and b'name="generator"' not in start
    return False


def render(
    result: dict[str, Any],
    evaluations: Sequence[Evaluation],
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
    tables = _tables(result, done)
    settings = {
        f"{run.path.name}, with weight {weight:g}" if done.run.question_only else "": flat(
            run.manifest.model, run.manifest.recipe, run.manifest.tuning
        )
        for run, weight in zip(done.run.members, done.run.weights, strict=True)
    }
    return templates.get_template("report.html").render(
        result | {"rule": rule_in_words(result["rule"]), "notes": left_out_notes(result)},
        tables=tables,
        charts=_charts(tables, evaluations),
        gallery=cards,
        figure=_figure(done),
        settings=settings,
        gradient=GRADIENT,
        looks=done.run.first.manifest.model.image,
        why_no_baseline=why_no_baseline,
    )


def _figure(done: Evaluation) -> str:
    return "confidence" if done.model.calibrated else "uncalibrated probability"


def _tables(result: dict[str, Any], done: Evaluation) -> dict[str, Table]:
    names = {
        "overall": "This run",
        "question_only": "The question alone",
        "commonest": "Always the commonest training answer",
        "other_image": "This run, given wrong pictures",
        "ceiling": "Ceiling: the best of its possible answers",
    }
    if 0 < result["other_image_questions"] < result["questions"]:
        names["other_image"] += f" (a sample of {result['other_image_questions']})"
    scores = [(name, result[key]) for key, name in names.items() if result[key] is not None]
    runs = [
        (run["run"], run["overall"], *(run["difference"] or dict.fromkeys("abc")).values())
        for run in result["runs"]
    ]
    figure = _figure(done)
    tables = {
        "baselines": Table(("Answers from", "Accuracy"), scores),
        "comparison": Table(("Run", "Accuracy", "Difference", "95% from", "to"), runs),
        "coverage": Table(
            (f"Min. {figure}", "Questions", "Answered, %", "Accuracy"),
            [tuple(row.values()) for row in result["coverage"]],
        ),
        "calibration": Table(
            (figure.capitalize(), "Questions", "Mean, %", "Accuracy"),
            reliability(done.confidence, done.scores),
        ),
        "confusions": Table(("Expected", "Answered", "Times"), confusions(done)),
    }
    for key, name in (("perAnswerType", "answer-types"), ("perQuestionType", "question-types")):
        counts = result["counts"][key]
        largest = sorted(counts, key=lambda kind: -counts[kind])[:TYPES]
        rows = [(kind, counts[kind], result[key][kind]) for kind in largest]
        tables[name] = Table(("Type", "Questions", "Accuracy"), rows)
    return tables


def _charts(tables: dict[str, Table], evaluations: Sequence[Evaluation]) -> dict[str, Any]:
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
        "val": chart(curves["val_accuracy"], "Epoch", "Validation accuracy"),
        "coverage": chart(covered, "Questions answered, %", "Accuracy"),
        "calibration": chart(
            measured | ideal, f"{_figure(evaluations[0]).capitalize()}, %", "Accuracy"
        ),
    }
