"""Options that several commands share, and how a command prints its result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pipeline.system.places import DEFAULT_RUN, DEFAULT_STORE
from pipeline.system.shell import quoted

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def run(default: str | None = DEFAULT_RUN) -> Decorator:
    shown = f"The run's folder.  [default: {default or DEFAULT_RUN}]"
    return click.option("--run", type=PATH, metavar="DIR", default=default, help=shown)


def features(default: str | None = DEFAULT_STORE) -> Decorator:
    shown = f"The feature store.  [default: {default or 'that of the run, else ' + DEFAULT_STORE}]"
    return click.option("--features", metavar="PATH", default=default, help=shown)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device = click.option("--device", default="auto", help="auto (default), cpu, cuda, cuda:N or mps.")
split = click.option(
    "--split", help="train, val, test...  [default: the file that --data names; else val]"
)
skip_missing = click.option(
    "--skip-missing", is_flag=True, help="Leave out the questions whose pictures are missing."
)
trust_code = click.option(
    "--trust-code", is_flag=True, help="Import the model that someone else's run names."
)
preset = click.option("--preset", metavar="NAME", help="A row of a paper's table: docs/papers.md.")
reading = together(
    click.option(
        "--splits",
        metavar="train=A+B,...",
        help="Which values of the split column make each split.  [default: the run's]",
    ),
    click.option(
        "--answer-keys",
        type=click.Choice(["letters", "from-0", "from-1", "text"]),
        help="What the answers beside choices are.  [default: the run's; else the way that fits]",
    ),
    click.option(
        "--answer-map",
        type=PATH,
        metavar="FILE",
        help="Two columns: a spelling, and the answer that it means.  [default: the run's]",
    ),
)
by = click.option(
    "--by", multiple=True, metavar="COLUMN", help="Score each value of this column. Repeatable."
)
questions = together(
    click.option(
        "--data",
        multiple=True,
        metavar="[SPLIT=]PATH",
        help="The questions' folder or file; or SPLIT=PATH for each split.  [default: that of the "
        "run, else vqa/, the current folder or the images' folder]",
    ),
    click.option(
        "--columns",
        metavar="image=A,...",
        help="Which fields hold image, question, answer, split, group, id and choices.",
    ),
)


def show(result: dict[str, Any], as_json: bool, text: str) -> dict[str, Any]:
    """Print a command's result, and return it for a caller such as `demo`."""
    from pipeline.system.console import escaped

    click.echo(json.dumps(result) if as_json else escaped(text))
    return result


def unless_default(option: str, value: str | Path) -> str:
    """The option as the next command needs it."""
    usual = str(value) in (DEFAULT_STORE, DEFAULT_RUN)
    return "" if usual else f" {option} {quoted(value)}"
