"""`pipeline extract`. Heavy imports wait until it runs."""

import sys
from typing import Any

import click

from pipeline.cli import encoder_options, options
from pipeline.cli.options import PATH, show
from pipeline.system.console import counted, say
from pipeline.system.shell import quoted


@click.command()
@encoder_options.backbone
@options.features()
@click.option("--storage", type=encoder_options.STORAGES, help=encoder_options.STORAGE_HELP)
@click.option("--like", type=PATH, metavar="RUN", help="Extract as for this run, to score it.")
@click.option("--attention", type=PATH, metavar="RUN", help="Use a finetune run's self-attention.")
@click.option("--workers", type=click.IntRange(1), help="Start this many dask workers here.")
@click.option("--scheduler", metavar="ADDRESS", help="Use a running dask cluster.")
@options.preset
@options.device
@options.as_json
def extract(as_json: bool, **given: Any) -> dict[str, Any]:
    """Cache a frozen encoder's features. A second run computes only what is new or damaged.

    \b
    Example:
      pipeline extract --images coco/
      pipeline extract --images coco/ --backbone siglip
    """
    from pipeline.extraction import api
    from pipeline.system.devices import claim_device

    if given["workers"] and given["scheduler"]:
        raise click.UsageError("Give --workers or --scheduler, not both.")
    claim_device("cpu" if given["scheduler"] else given["device"])
    result = api.extract(**given)
    text = (
        f"Extracted {counted(result['extracted'], 'image')} into {result['features']}; "
        f"{counted(result['skipped'], 'was', 'were')} already there, "
        f"{len(result['failed']):,} failed."
    )
    show(result, as_json, text)
    if result["failed"]:
        sys.exit(1)
    following = f"eval --run {quoted(given['like'])}" if given["like"] else "train"
    say(f"Next: pipeline {following}{options.unless_default('--features', result['features'])}")
    return result
