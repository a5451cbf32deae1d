"""eval, ask and report. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.cli.options import PATH, show
from pipeline.system.places import DEFAULT_RUN

stores = click.option(
    "--features",
    multiple=True,
    metavar="PATH",
    help="The feature store; repeat it for a run that has two.  [default: that of the run]",
)


@click.command("eval")
@options.split
@click.option("--run", type=PATH, metavar="DIR|PACK", help=f"[default: {DEFAULT_RUN}]")
@options.questions
@options.reading
@click.option(
    "--images",
    type=PATH,
    multiple=True,
    metavar="DIR",
    help="Score on these pictures, with no store. A pack needs it. Repeat it for several folders.",
)
@stores
@click.option("--results", type=PATH, metavar="FILE", help="Score this file instead of a run.")
@click.option(
    "--output",
    type=PATH,
    metavar="FILE",
    help="Where a run's answers go.  [default: RUN/results-SPLIT.json]",
)
@click.option(
    "--details",
    type=PATH,
    metavar="FILE",
    help="Write your rows with each prediction and score: .csv, .jsonl, .parquet or .xlsx.",
)
@options.by
@click.option(
    "--rule",
    type=click.Choice(["2021", "2016", "exact", "consensus"]),
    help="How answers are scored: docs/scoring.md.  [default: the run's own, else the data's]",
)
@options.skip_missing
@options.trust_code
@click.option("--per-question", is_flag=True, help="Add each question's score.")
@options.device
@options.as_json
def evaluate(as_json: bool, **given: Any) -> dict[str, Any]:
    """Score a run, a pack, or anyone's results file.

    \b
    Example:
      pipeline eval --split test --by modality --details errors.xlsx
      pipeline eval --run model.vqa --images new/ --data new.csv
      pipeline eval --split val --results theirs.json --rule 2016
    """
    import pipeline
    from eval.scoring import as_table
    from pipeline.system.console import say

    result = pipeline.evaluate(**given)
    show(result, as_json, "" if as_json else as_table(result))
    is_run = not (given["results"] or Path(given["run"] or "").is_file())
    if is_run and result["overall"] is not None:
        say(f"Next: {_report_command(given)}")
    return result


def _report_command(given: dict[str, Any]) -> str:
    """The one that reports on the same questions."""
    from pipeline.runs.record import command_line

    own = ("results", "output", "details", "rule", "per_question", "device")
    return command_line("report", {key: value for key, value in given.items() if key not in own})


@click.command()
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN]...")
@options.run(None)
@options.split
@options.questions
@options.reading
@stores
@click.option(
    "--images",
    type=PATH,
    multiple=True,
    metavar="DIR",
    help="The pictures, if they are new or have moved. Repeat it for several folders.",
)
@options.by
@click.option("--output", type=PATH, metavar="FILE", help="[default: RUN/report.html]")
@options.skip_missing
@click.option("--skip-baseline", is_flag=True, help="Train no question-only model to compare with.")
@options.trust_code
@options.device
@options.as_json
def report(runs: tuple[Path, ...], run: Path | None, as_json: bool, **given: Any) -> None:
    """Write a self-contained HTML page about a run. Further runs are compared with it.

    \b
    Example:
      pipeline report
      pipeline report runs/default runs/small-k --split test --by modality
    """
    from eval.scoring import report_lines
    from pipeline.report import api

    result = api.report([*([run] if run else []), *runs], **given)
    show(result, as_json, report_lines(result))
