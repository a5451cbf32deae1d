"""pack."""

import shlex
from pathlib import Path

import click

from pipeline.cli import options
from pipeline.cli.options import PATH, show


@click.command()
@click.option("--output", type=PATH, metavar="FILE", required=True, help="Such as model.vqa.")
@options.run()
@options.as_json
def pack(output: Path, run: Path, as_json: bool) -> None:
    """Write one file that answers offline, and holds no training question, picture or path.

    \b
    Example:
      pipeline pack --output model.vqa
      pipeline ask photo.jpg "What color is the bus?" --run model.vqa
    """
    from pipeline.runs.folder import Run
    from pipeline.runs.pack import write_pack
    from pipeline.settings import MODELS
    from pipeline.system.console import human_bytes, say

    opened = Run(run)
    write_pack(opened, output)
    if not opened.is_finished():
        say(f"WARNING: {run} is unfinished: the pack has its best weights so far.")
    if own := {member.manifest.model.model for member, _ in opened.members} - set(MODELS):
        say(f"The pack holds no code. Whoever uses it also needs {', '.join(own)}.")
    size = output.stat().st_size
    show({"output": str(output), "bytes": size}, as_json, f"Wrote {output} ({human_bytes(size)}).")
    say(f"Next: pipeline serve --run {shlex.quote(str(output))}{' --trust-code' * bool(own)}")
