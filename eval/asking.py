"""What ask, predict and serve share: their options, and the form of an answer."""

from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.options import DEFAULT_RUN, PATH, device, together, trust_code
from pipeline.errors import PipelineError

if TYPE_CHECKING:
    from pipeline.runs.explanation import Explanation

MOST_CHOICES, LONGEST_CHOICE = 256, 1000


def _share(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 0 <= value <= 1:
        raise click.BadParameter("give a number from 0 to 1, such as 0.8 for 80%.")
    return value


model = together(
    click.option(
        "--run",
        type=PATH,
        metavar="DIR|FILE",
        default=DEFAULT_RUN,
        help=f"The run's folder, or a pack.  [default: {DEFAULT_RUN}]",
    ),
    click.option(
        "--min-confidence",
        default=0.0,
        callback=_share,
        metavar="P",
        help="Leave the answer blank below this, from 0 to 1. `report` helps to choose it.",
    ),
    trust_code,
    device,
)
choices = click.option("--choices", metavar='"A,B,C"', help="Answer with one of these.")


def typed(text: str) -> str:
    """A terminal may hand over bytes that are no text."""
    return text.encode(errors="replace").decode()


def checked_question(text: str) -> str:
    from pipeline.questions.tokens import question_problem

    if problem := question_problem(question := typed(text).strip()):
        raise PipelineError(f"Cannot ask '{question[:60]}': {problem}.")
    return question


def checked_choices(text: str | None) -> list[str]:
    from pipeline.questions.cells import parse_choices

    try:
        listed = [*filter(None, parse_choices(typed(text or "")))]
    except ValueError as error:
        raise PipelineError(f"Cannot read the choices ({error}). Write them as a,b,c.") from None
    if len(listed) > MOST_CHOICES or any(len(choice) > LONGEST_CHOICE for choice in listed):
        raise PipelineError(
            f"Give at most {MOST_CHOICES} choices, of at most {LONGEST_CHOICE:,} characters each."
        )
    return listed


def reply(explained: "Explanation", min_confidence: float) -> dict[str, Any]:
    """What `ask --json` prints, and `serve` sends."""
    if explained.error:
        raise PipelineError(explained.error)
    best = explained.answers[0]
    return {
        "answers": explained.answers,
        "prediction": best.answer if best.probability >= min_confidence else None,
        "confidence": best.probability,
        "unknown_words": list(explained.unknown_words),
        "unscored": list(explained.unscored),
    }
