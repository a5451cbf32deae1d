"""eval, ask and report. Heavy imports wait until a command runs."""

import shlex
from pathlib import Path
from typing import Any

import click

from eval import asking
from pipeline.cli import options
from pipeline.cli.options import PATH, show

stores = click.option(
    "--features",
    multiple=True,
    metavar="PATH",
    help="The feature store; repeat it for a run that has two.  [default: that of the run]",
)


@click.command("eval")
@options.split
@options.run(None)
@options.questions
@stores
@click.option("--results", type=PATH, metavar="FILE", help="Score this file instead of a run.")
@click.option(
    "--output",
    type=PATH,
    metavar="FILE",
    help="Where a run's answers go.  [default: RUN/results-SPLIT.json]",
)
@click.option(
    "--rule", type=click.Choice(["2021", "2016"]), help="[default: the run's own; 2021 for a file]"
)
@options.skip_missing
@options.trust_code
@click.option("--per-question", is_flag=True, help="Add each question's score.")
@options.device
@options.as_json
def evaluate(as_json: bool, **given: Any) -> dict[str, Any]:
    """Give the official VQA accuracy of a run, or of anyone's results file.

    \b
    Example:
      pipeline eval --split val
      pipeline eval --split val --results theirs.json --rule 2016
    """
    import pipeline
    from eval.scoring import as_table
    from pipeline.system.console import say

    result = pipeline.evaluate(**given)
    show(result, as_json, "" if as_json else as_table(result))
    if given["results"] is None and result["overall"] is not None:
        say(f"Next: {_report_command(given)}")
    return result


def _report_command(given: dict[str, Any]) -> str:
    """The one that reports on the same questions."""
    words = ["pipeline", "report"]
    for name in ("run", "split", "data", "columns", "features", "skip_missing", "trust_code"):
        option, value = f"--{name.replace('_', '-')}", given[name]
        for one in filter(None, value if isinstance(value, tuple | list) else [value]):
            words += [option] if one is True else [option, str(one)]
    return shlex.join(words)


@click.command()
@click.argument("image", type=PATH)
@click.argument("question")
@asking.choices
@click.option("--top", type=click.IntRange(1), default=5, help="Answers to show.  [default: 5]")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw where the model looked.")
@asking.model
@options.as_json
def ask(
    image: Path,
    question: str,
    choices: str | None,
    top: int,
    plot: Path | None,
    run: Path,
    min_confidence: float,
    as_json: bool,
    **loading: Any,
) -> None:
    """Answer a question about any picture, from the run's folder or a pack alone.

    \b
    Example:
      pipeline ask photo.jpg "What color is the bus?" --plot why.png
      pipeline ask scan.png "Which organ is this?" --choices "lung,liver" --min-confidence 0.8
    """
    from pipeline.system.console import say

    question, listed = asking.checked_question(question), asking.checked_choices(choices)
    from pipeline.runs.predictor import load_run

    (explained,) = load_run(run, **loading).explain(image, question, top, listed)
    if plot is not None:
        explained.plot(image, plot)
    result = asking.reply(explained, min_confidence)
    if explained.unknown_words:
        say(f"The model does not know these words: {', '.join(explained.unknown_words)}.")
    if explained.unscored:
        say(f"Never training answers, so not considered: {', '.join(explained.unscored)}.")
    lines = [f"{answer.probability:6.1%}  {answer.answer}" for answer in explained.answers]
    if result["prediction"] is None:
        lines.insert(0, f"Not sure: no answer reaches {100 * min_confidence:g}%.")
    show(result, as_json, "\n".join(lines))


@click.command()
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN]...")
@options.run(None)
@options.split
@options.questions
@stores
@click.option("--images", type=PATH, metavar="DIR", help="The pictures, if they have moved.")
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
      pipeline report runs/default runs/small-k
    """
    from eval.scoring import report_lines
    from pipeline.report import api

    result = api.report([*([run] if run else []), *runs], **given)
    show(result, as_json, report_lines(result))
