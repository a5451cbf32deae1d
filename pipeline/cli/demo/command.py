"""`pipeline demo`. It calls the three stages through the command group, as a user would."""

import sys
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.system.shell import quoted

# A narrow backbone and 6×6 locations keep the demo to a couple of minutes on two cores.
BACKBONE, EPOCHS = ("--backbone", "resnet34", "--size", "96"), 12


@click.command()
@click.option("--folder", type=options.PATH, default="demo", help="Where to work.  [default: demo]")
@click.option(
    "--scenes", type=click.IntRange(10, 100_000), default=1500, help="To train on.  [default: 1500]"
)
@click.option("--weights", metavar="HUB_ID|FILE|random", help="ResNet-34 weights.")
@options.device
@options.as_json
def demo(folder: Path, scenes: int, weights: str | None, device: str, as_json: bool) -> None:
    """Draw scenes of coloured shapes, then extract, train and score on them.

    \b
    Example:
      pipeline demo
    """
    from pipeline.cli.demo.data import best_guessing, image_path, write_data
    from pipeline.system.console import say

    began, counts = time.monotonic(), {"train": scenes, "val": scenes // 5}
    say(f"Drawing {sum(counts.values()):,} scenes into {folder}.")
    write_data(folder, counts)
    if weights and Path(weights).exists():
        weights = str(Path(weights).resolve())
    chosen = ["--weights", weights] if weights else []
    with chdir(folder), redirect_stdout(sys.stderr):
        _run(device, "extract", "--images", "coco/", *BACKBONE, *chosen)
        _run(device, "train", "--epochs", str(EPOCHS))
        result = _run(device, "eval", "--split", "val")
    model = result["perQuestionType"] | {"overall": result["overall"]}
    guessing = best_guessing("val", counts["val"])
    lines = [f"\n{'':<10}{'model':>8}{'best guess from the question alone':>38}"]
    lines += [f"{group:<10}{model[group]:>8.2f}{guessing[group]:>38.2f}" for group in model]
    result |= {"results": str(folder / result["results"]), "question_only": guessing}
    options.show(result | {"seconds": time.monotonic() - began}, as_json, "\n".join(lines))
    picture, run = image_path(folder, "val", 1_000_001), folder / options.DEFAULT_RUN
    ask = ["pipeline", "ask", str(picture), "How many things are there?", "--run", str(run)]
    say(f"\nTook {time.monotonic() - began:.0f} s. Next: {quoted(*ask)}")


def _run(device: str, name: str, *arguments: str) -> Any:
    root = click.get_current_context().find_root()
    arguments += () if device == "auto" else ("--device", device)
    click.echo(f"\n$ {quoted('pipeline', name, *arguments)}", err=True)
    assert isinstance(root.command, click.Group)
    command = root.command.get_command(root, name)
    assert command is not None
    with command.make_context(name, list(arguments), parent=root) as context:
        return command.invoke(context)
