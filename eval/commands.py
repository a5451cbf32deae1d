"""eval, ask and report. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.cli.options import DEFAULT_RUN, PATH, show


@click.command("eval")
@options.split
@options.run(None)
@options.questions
@options.features(None)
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
    if given["results"] is None:
        where = options.unless_default("--run", given["run"] or DEFAULT_RUN)
        say(f'Next: pipeline report{where}, or pipeline ask IMAGE "QUESTION"{where}')
    return result


@click.command()
@click.argument("image", type=PATH)
@click.argument("question")
@options.run()
@click.option("--top", type=click.IntRange(1), default=5, help="Answers to show.  [default: 5]")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw where the model looked.")
@options.device
@options.as_json
def ask(
    image: Path, question: str, run: Path, top: int, plot: Path | None, device: str, as_json: bool
) -> None:
    """Answer a question about any picture, from the run's folder alone.

    \b
    Example:
      pipeline ask photo.jpg "What color is the bus?" --plot why.png
    """
    from pipeline.runs.predictor import load_run

    (explained,) = load_run(run, device).explain(image, question, top)
    if plot is not None:
        explained.plot(image, plot)
    answers = explained.answers
    lines = [f"{answer.probability:6.1%}  {answer.answer}" for answer in answers]
    show({"answers": answers}, as_json, "\n".join(lines))


@click.command()
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN]...")
@options.run(None)
@options.split
@options.questions
@options.features(None)
@click.option("--images", type=PATH, metavar="DIR", help="The pictures, if they have moved.")
@options.device
@options.as_json
def report(
    runs: tuple[Path, ...],
    run: Path | None,
    split: str | None,
    data: tuple[str, ...],
    columns: str | None,
    features: str | None,
    images: Path | None,
    device: str,
    as_json: bool,
) -> None:
    """Write a self-contained HTML page into the run's folder. Further runs are compared with it.

    \b
    Example:
      pipeline report
      pipeline report runs/default runs/small-k
    """
    from eval.report.analysis import analyse, compare
    from eval.report.page import write_page
    from pipeline.runs.evaluation import evaluate_run
    from pipeline.runs.folder import Run
    from pipeline.system.console import say
    from pipeline.system.devices import claim_device

    opened = [Run(path) for path in [*([run] if run else []), *runs] or [Path(DEFAULT_RUN)]]
    done = [
        evaluate_run(each, split, data, features, claim_device(device), columns) for each in opened
    ]
    rows, analysis = compare(done), analyse(done[0], images)
    page = opened[0].path / ("report.html" if len(rows) == 1 else "comparison.html")
    write_page(page, analysis, rows)
    if not all(card["picture"] for card in analysis["gallery"]):
        say("Some pictures were not found. If their folder has moved, name it with --images.")
    lines = [f"{row['overall']:6.2f}  {row['run']}  {row['difference'] or ''}" for row in rows]
    result = {"report": str(page), "overall": rows[0]["overall"]}
    result["other_image"] = analysis["other_image"]
    result["runs"] = [
        {"run": row["run"], "overall": row["overall"], "difference": gap and gap._asdict()}
        for row in rows
        for gap in [row["difference"]]
    ]
    show(result, as_json, "\n".join([*lines, f"Open {page}"]))
