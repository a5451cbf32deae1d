"""pack."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.cli.options import PATH, show
from pipeline.system.shell import quoted


@click.command()
@click.option("--output", type=PATH, metavar="FILE", required=True, help="Such as model.vqa.")
@click.option(
    "--new-choices",
    is_flag=True,
    help="Also score choices that were never training answers, at twice the size or more.  "
    "[default: if the run was trained on multiple choice]",
)
@options.run()
@options.trust_code
@click.option("--device", default="cpu", help="For the check.  [default: cpu, whose sums repeat]")
@options.as_json
def pack(output: Path, run: Path, as_json: bool, **given: Any) -> None:
    """Write one file that answers offline, and holds no training question, picture or path.

    \b
    Example:
      pipeline pack --output model.vqa
      pipeline ask photo.jpg "What color is the bus?" --run model.vqa
    """
    from pipeline.export import api
    from pipeline.runs.folder import open_run
    from pipeline.settings import MODELS
    from pipeline.system.console import human_bytes, say

    result = api.pack(run, output=output, **given)
    show(result, as_json, f"Wrote {output} ({human_bytes(result['bytes'])}).")
    if own := {member.manifest.model.model for member in open_run(run).members} - set(MODELS):
        say(f"The pack holds no code. Whoever uses it also needs {', '.join(own)}.")
    say(f"Next: pipeline serve --run {quoted(output)}{' --trust-code' * bool(own)}")
