"""`pipeline fit`. Heavy imports wait until it runs."""

from pathlib import Path
from typing import Any

import click

import pipeline
from pipeline.cli import options
from pipeline.system.process import tune_memory
from train.commands import assignments, folds, seed


@click.command()
@click.option(
    "--images",
    type=options.PATH,
    metavar="DIR",
    required=True,
    multiple=True,
    help="Read at any depth. Repeat it for several folders.",
)
@options.questions
@options.reading
@options.run()
@click.option(
    "--best", is_flag=True, help="Add BLIP: more accurate on photos, and four times slower."
)
@seed
@click.option(
    "--seeds",
    type=click.IntRange(1),
    metavar="N",
    help="Train N times, and give the mean and spread. The model is the first.",
)
@folds
@options.skip_missing
@click.option(
    "--weights",
    metavar="HUB_ID|FOLDER",
    help="Any vision model of transformers, timm or open_clip, in SigLIP's place.",
)
@click.option("--blip-weights", metavar="HUB_ID|FOLDER", help="Another in BLIP's; implies --best.")
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16", "int8"]),
    help="The encoders' arithmetic.  [default: auto]",
)
@click.option(
    "--range",
    metavar="LOW,HIGH",
    help="Black and white in 16-bit and float pictures.  [default: from their values]",
)
@assignments
@options.device
@options.as_json
def fit(as_json: bool, **given: Any) -> dict[str, Any]:
    """From pictures and questions to the best model that this machine can train, with its report.

    \b
    Example:
      pipeline fit --images images/
    """
    from pipeline.system.console import say

    tune_memory()
    result = pipeline.fit(**given)
    options.show(result, as_json, "" if as_json else _table(result))
    run = options.unless_default("--run", given["run"])
    split = " --split test" if "test" in result["splits"] else ""
    if steps := "".join(f"\n  - {step}" for step in result["advice"]):
        say(f"\nThe picture adds nothing that can be shown, so do not use this model yet.{steps}")
    else:
        say(f"Next: pipeline eval{split}{run}\n  or: pipeline serve{run}")
    return result


def _table(result: dict[str, Any]) -> str:
    from pipeline.scoring.accuracy import left_out_notes, scored_by
    from pipeline.scoring.intervals import seeds_in_words
    from pipeline.training.folds import folds_table

    gain, lines = result["gain"], [f"\n{'Model':<25}{'held out':>8}  share"]
    for row in result["candidates"]:
        kept = f"{row['share']:5.0%}" if row["share"] else "    -"
        lines.append(f"{Path(row['run']).name:<26}{row['overall']:7.2f}  {kept}")
    if "folds" in result:
        lines += ["", folds_table(result)]
    lines += [
        f"\nOn {result['questions']:,} questions of '{result['split']}', scored by "
        f"{scored_by(result)}:",
        f"{'  the model':<26}{result['overall']:7.2f}",
        f"{'  the question alone':<26}{result['question_only']:7.2f}",
        f"{'  what the picture adds':<26}{gain['mean']:+7.2f}  "
        f"(95% interval {gain['low']:+.2f} to {gain['high']:+.2f})",
        *([f"  On val, {seeds_in_words(result['seeds'])}"] if "seeds" in result else []),
        *left_out_notes(result),
        *(f"WARNING: {warning}" for warning in result["warnings"]),
        f"\nThe model is in {result['run']}, and its report is {result['report']}.",
    ]
    return "\n".join(lines)
