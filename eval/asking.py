"""What ask, predict and serve share: their options, and the form of an answer."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.options import DEFAULT_RUN, PATH, device, together, trust_code
from pipeline.errors import PipelineError
from pipeline.inference import replies

if TYPE_CHECKING:
    from pipeline.inference.explanation import Explanation
    from pipeline.inference.predictor import TrainedRun

MOST_CHOICES, LONGEST_CHOICE = 256, 1000


def _share(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 0 <= value <= 1:
        raise click.BadParameter("give a number from 0 to 1, such as 0.8 for 80%.")
    return value


run = click.option(
    "--run",
    type=PATH,
    metavar="DIR|FILE",
    default=DEFAULT_RUN,
    help=f"The run's folder, or a pack.  [default: {DEFAULT_RUN}]",
)
model = together(
    run,
    click.option(
        "--min-confidence",
        default=0.0,
        callback=_share,
        metavar="P",
        help="Leave the answer blank below this, from 0 to 1. `info` suggests one.",
    ),
    trust_code,
    device,
)
choices = click.option(
    "--choices", multiple=True, metavar='"A,B,C"', help="Answer with one of these. Repeatable."
)


def loaded(run: Path, min_confidence: float, trust_code: bool, device: str) -> TrainedRun:
    """The run that the options of `model` name."""
    from pipeline.inference.predictor import load_run
    from pipeline.system.console import say
    from pipeline.system.devices import claim_device

    claim_device(device)
    trained = load_run(run, device, trust_code)
    trained.check_min_confidence(min_confidence)
    if not trained.calibrated:
        say(
            f"{run} was not calibrated on held-out questions, so it gives no confidence. Its "
            "probabilities rank the answers, and can be far above the chance of being right."
        )
    return trained


def typed_choices(texts: Iterable[str]) -> list[str]:
    """Those of each `a,b,c` together."""
    from pipeline.inference.arguments import checked_choices, split_choices
    from pipeline.questions.cells import parse_choices

    listed = parse_choices([choice for text in texts for choice in split_choices(text)])
    if len(listed) > MOST_CHOICES or any(len(choice) > LONGEST_CHOICE for choice in listed):
        raise PipelineError(
            f"Give at most {MOST_CHOICES} choices, of at most {LONGEST_CHOICE:,} characters each."
        )
    if len(listed := checked_choices(listed)) == 1:
        raise PipelineError(
            f"'{listed[0][:60]}' is the only choice, so it could not lose. Give two or more, with "
            "commas between them."
        )
    return listed


def reply(explained: Explanation, min_confidence: float) -> dict[str, Any]:
    """What `ask --json` prints, and `serve` sends."""
    if explained.error:
        raise PipelineError(explained.error)
    notes = explained.unknown_words, explained.unscored, explained.unfamiliar
    return replies.reply(explained.answers, explained.calibrated, *notes, min_confidence)
