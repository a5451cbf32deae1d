"""predict."""

import sys
from typing import Any

import click

from eval import asking
from pipeline.cli import options
from pipeline.cli.options import PATH, show


@click.command()
@click.option(
    "--images",
    type=PATH,
    metavar="DIR",
    required=True,
    multiple=True,
    help="The pictures' folder. Repeatable.",
)
@click.option("--data", metavar="TABLE", help="Rows that each name a picture and a question.")
@click.option(
    "--columns",
    metavar="image=A,...",
    help="Which fields hold image, question and choices.  [default: as in the run, or by name]",
)
@click.option(
    "--question",
    "questions",
    multiple=True,
    metavar="TEXT",
    help="Ask this of every picture. Repeatable.",
)
@asking.choices
@click.option(
    "--output", type=PATH, metavar="FILE", required=True, help=".csv, .jsonl, .parquet or .xlsx."
)
@asking.model
@options.as_json
def predict(as_json: bool, **given: Any) -> None:
    """Answer a table of questions, or the same questions on every picture, into a table.

    \b
    Example:
      pipeline predict --images new/ --data questions.csv --output answers.xlsx
      pipeline predict --images new/ --question "Is there a fracture?" --output answers.csv
    """
    if bool(given["data"]) == bool(given["questions"]):
        raise click.UsageError("Give either --data TABLE or --question TEXT.")
    from eval.prediction.job import predict_table

    result = predict_table(**given)
    unsure = f" ({result['unsure']:,} left blank as not sure)" if result["unsure"] else ""
    failed = f", {result['failed']:,} failed" if result["failed"] else ""
    show(result, as_json, f"{result['predicted']:,} answered{unsure}{failed}: {result['output']}")
    if result["failed"]:
        sys.exit(1)
