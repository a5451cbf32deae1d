"""ask."""

from pathlib import Path
from typing import Any

import click

from eval import asking
from pipeline.cli import options
from pipeline.cli.options import PATH, show
from pipeline.inference.replies import unfamiliar_note


@click.command()
@click.argument("image", type=PATH)
@click.argument("question")
@asking.choices
@click.option("--top", type=click.IntRange(1), default=5, help="Answers to show.  [default: 5]")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw what the answer rests on.")
@asking.model
@options.as_json
def ask(
    image: Path,
    question: str,
    choices: tuple[str, ...],
    top: int,
    plot: Path | None,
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
    from pipeline.inference.arguments import checked
    from pipeline.system.console import escaped, say

    asked = checked(question, asking.typed_choices(choices))
    model = asking.loaded(min_confidence=min_confidence, **loading)
    (explained,) = model.explain(image, asked.text, top, [asked.choices], plot is not None)
    if plot is not None:
        explained.plot(image, plot)
    result = asking.reply(explained, min_confidence)
    if explained.unknown_words:
        say(f"The model does not know these words: {', '.join(explained.unknown_words)}.")
    if explained.unscored:
        say(f"Never training answers, so not considered: {', '.join(explained.unscored)}.")
    lines = [
        f"{explained.figure(answer):>6}  {escaped(answer.answer, one_line=True)}"
        for answer in explained.answers
    ]
    if explained.unfamiliar:
        unsure = "Not sure. " * (result["prediction"] is None)
        lines.insert(0, unsure + unfamiliar_note(explained.unfamiliar))
    elif result["prediction"] is None:
        lines.insert(0, f"Not sure: no answer reaches {100 * min_confidence:g}%.")
    show(result, as_json, "\n".join(lines))
