"""eval and ask. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

from pipeline import options
from pipeline.options import DEFAULT_RUN, PATH, show


@click.command("eval")
@click.option("--split", default="val", help="train, val, test or test-dev.  [default: val]")
@options.run(None)
@options.data
@options.features(None)
@click.option("--results", type=PATH, metavar="FILE", help="Score this file instead of a run.")
@click.option(
    "--output",
    type=PATH,
    metavar="FILE",
    help="Where a run's answers go.  [default: RUN/results-SPLIT.json]",
)
@click.option(
    "--rule", type=click.Choice(["2021", "2016"]), help="[default: that of the run, else 2021]"
)
@click.option("--per-question", is_flag=True, help="Add each question's score.")
@options.device
@options.as_json
def evaluate(
    split: str,
    run: Path | None,
    data: Path | None,
    features: str | None,
    results: Path | None,
    output: Path | None,
    rule: str | None,
    per_question: bool,
    device: str,
    as_json: bool,
) -> dict[str, Any]:
    """Give the official VQA accuracy of a run, or of anyone's results file.

    \b
    Example:
      pipeline eval --split val
      pipeline eval --split val --results theirs.json --rule 2016
    """
    from eval.scoring import as_table, score_file, score_run
    from pipeline.run import Run

    if results is None:
        opened = Run(run or Path(DEFAULT_RUN))
        result = score_run(opened, split, data, features, output, rule, per_question, device)
    elif output is not None or not results.exists():
        raise click.UsageError(
            f"--results takes an existing file to score, without --output; got {results}. "
            "To choose where a run's answers are written, use --output alone."
        )
    else:
        result = score_file(results, split, data, run, rule or "2021", per_question)
    return show(result, as_json, "" if as_json else as_table(result))


@click.command()
@click.argument("image", type=PATH)
@click.argument("question")
@options.run()
@click.option("--top", type=click.IntRange(1), default=5, help="Answers to show.  [default: 5]")
@options.device
@options.as_json
def ask(image: Path, question: str, run: Path, top: int, device: str, as_json: bool) -> None:
    """Answer a question about any picture, from the run's folder alone.

    \b
    Example:
      pipeline ask photo.jpg "What color is the bus?"
    """
    from pipeline.prediction import load_run

    answers = load_run(run, device).ask(image, question, top)
    lines = [f"{answer.probability:6.1%}  {answer.answer}" for answer in answers]
    show({"answers": answers}, as_json, "\n".join(lines))
