"""info."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from eval import asking
from pipeline.cli import options
from pipeline.cli.options import show

ANSWERS_SHOWN = 12
UNKNOWN = "not recorded"


@click.command()
@asking.run
@options.as_json
def info(run: Path, as_json: bool) -> None:
    """Say what a run or a pack was trained on, how well it scores, and what to ask it.

    \b
    Example:
      pipeline info --run model.vqa
    """
    from pipeline.inference.info import info
    from pipeline.system.console import escaped

    result = info(run)
    rows = [*facts(result), ("Examples", result["examples"] or ["none"])]
    lines = [
        f"{'' if number else title:<14}{escaped(text, one_line=True)}"
        for title, texts in rows
        for number, text in enumerate(texts)
    ]
    show(result, as_json, "\n".join(lines))


def facts(about: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Titles and their lines, for the terminal and for the page."""
    from pipeline.system.console import counted

    sizes = [counted(about[key], key[:-1]) for key in ("questions", "images") if about[key]]
    yield "Trained on", [" about ".join(sizes) or UNKNOWN, *(about["data"] or ())]
    release = about["version"] and f"with vqa-pipeline {about['version']}"
    yield "Trained", [", ".join(filter(None, (about["trained"], release))) or UNKNOWN]
    named = [
        f"{one['name']} ({one['reads']}s), licence: {one['licence'] or 'none found'}"
        for one in about["encoders"]
    ]
    yield "Encoders", named or ["none"]
    yield "Accuracy", [*_scores(about)]
    yield "Threshold", [_threshold(about)]
    more = ", …" * (about["answers"] > ANSWERS_SHOWN)
    some = ", ".join(about["known_answers"][:ANSWERS_SHOWN])
    yield "Answers", [f"one of {about['answers']:,}: {some}{more}"]
    checked = " or ".join(f"a {kind}" for kind in about["checks"])
    told = f"it says when {checked} is unlike those it was trained on"
    yield "Unfamiliar", [told if checked else "it cannot tell when an input is unlike its training"]


def _scores(about: dict[str, Any]) -> Iterator[str]:
    from pipeline.scoring.accuracy import scored_by

    if about["overall"] is None:
        yield f"{UNKNOWN}; `pipeline eval` measures it"
    else:
        interval = about["interval"] and " (95% interval {:.1f} to {:.1f})".format(
            *about["interval"]
        )
        count = f"{about['scored']:,} " if about["scored"] else ""
        yield f"{about['overall']:.1f}%{interval or ''} on {count}held-out questions"
        if about["rule"]:
            yield f"scored by {scored_by(about)}"
    if about["question_only"] is not None:
        yield f"{about['question_only']:.1f}% from the question alone, without the picture"


def _threshold(about: dict[str, Any]) -> str:
    if not about["calibrated"]:
        return "none: it was not calibrated, so it gives no confidence"
    if not (found := about["threshold"]):
        return "none: no threshold halves its errors" if about["scored"] else UNKNOWN
    return (
        f"--min-confidence {found['min_confidence']:g} answers {found['coverage']:.0f}% of "
        f"questions, with an accuracy of {found['accuracy']:.1f}%"
    )
