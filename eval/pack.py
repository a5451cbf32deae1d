"""pack."""

from pathlib import Path

import click

from pipeline.cli import options
from pipeline.cli.options import PATH, show
from pipeline.system.shell import quoted


@click.command()
@click.option("--output", type=PATH, metavar="FILE", required=True, help="Such as model.vqa.")
@options.run()
@options.trust_code
@click.option("--device", default="cpu", help="For the check.  [default: cpu, whose sums repeat]")
@options.as_json
def pack(output: Path, run: Path, trust_code: bool, device: str, as_json: bool) -> None:
    """Write one file that answers offline, and holds no training question, picture or path.

    \b
    Example:
      pipeline pack --output model.vqa
      pipeline ask photo.jpg "What color is the bus?" --run model.vqa
    """
    from pipeline.inference.packing import make_pack
    from pipeline.runs.folder import is_finished, open_run
    from pipeline.settings import MODELS
    from pipeline.system.console import human_bytes, say
    from pipeline.system.devices import claim_device

    opened = open_run(run)
    checked = make_pack(opened, output, claim_device(device), trust_code)
    say(f"Checked on {checked} questions: the pack gives the run's probabilities.")
    if not is_finished(opened):
        say(f"WARNING: {run} is unfinished: the pack has its best weights so far.")
    if own := {member.manifest.model.model for member in opened.members} - set(MODELS):
        say(f"The pack holds no code. Whoever uses it also needs {', '.join(own)}.")
    size = output.stat().st_size
    show({"output": str(output), "bytes": size}, as_json, f"Wrote {output} ({human_bytes(size)}).")
    say(f"Next: pipeline serve --run {quoted(output)}{' --trust-code' * bool(own)}")
