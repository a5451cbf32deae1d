"""pack."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import options
from pipeline.cli.options import PATH, show
from pipeline.system.shell import quoted


@click.command()
@click.option("--output", type=PATH, required=True, help="Such as model.vqa; for onnx, a folder.")
@click.option(
    "--format",
    type=click.Choice(["vqa", "onnx"], case_sensitive=False),
    default="vqa",
    help="One file that this package opens (default), or a folder that answers without torch.",
)
@click.option(
    "--new-choices",
    is_flag=True,
    help="Also score choices that were never training answers, at twice the size or more.  "
    "[default: if the run was trained on multiple choice]",
)
@options.run()
@click.option("--split", help="For onnx: what it is scored on.  [default: val]")
@options.questions
@click.option("--images", multiple=True, metavar="DIR", help="For onnx: the questions' pictures.")
@options.trust_code
@click.option("--device", default="cpu", help="For the check.  [default: cpu, whose sums repeat]")
@options.as_json
def pack(output: Path, run: Path, as_json: bool, **given: Any) -> None:
    """Write a model that answers offline, and holds no training question, picture or path.

    \b
    Example:
      pipeline pack --output model.vqa
      pipeline ask photo.jpg "What color is the bus?" --run model.vqa
      pipeline pack --format onnx --output model-onnx
    """
    from pipeline.export import api
    from pipeline.runs.folder import open_run
    from pipeline.settings import MODELS
    from pipeline.system.console import counted, human_bytes, say

    result = api.pack(run, output=output, **given)
    text = f"Wrote {output} ({human_bytes(result['bytes'])})."
    if given["format"] == "onnx":
        scores = (
            f"On {counted(result['questions'], 'question')} of '{result['split']}', ONNX scores "
            f"{result['overall']:.2f} and the run {result['run_overall']:.2f}. Rounding changed "
            f"{counted(result['changed'], 'answer')}."
        )
        show(result, as_json, f"{scores}\n{text}")
        say(f'Next: python {quoted(output / "answer.py")} PICTURE "QUESTION"')
        return
    show(result, as_json, text)
    if own := {member.manifest.model.model for member in open_run(run).members} - set(MODELS):
        say(f"The pack holds no code. Whoever uses it also needs {', '.join(own)}.")
    say(f"Next: pipeline serve --run {quoted(output)}{' --trust-code' * bool(own)}")
