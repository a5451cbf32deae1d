"""`pipeline extract`. Heavy imports wait until it runs."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from pipeline.cli import encoder_options, options
from pipeline.cli.options import PATH, show


@click.command()
@encoder_options.backbone
@options.features()
@encoder_options.storage
@click.option("--attention", type=PATH, metavar="RUN", help="Use a finetune run's self-attention.")
@click.option("--workers", type=click.IntRange(1), help="Start this many dask workers here.")
@click.option("--scheduler", metavar="ADDRESS", help="Use a running dask cluster.")
@options.preset
@options.device
@options.as_json
def extract(
    images: Path,
    features: str,
    attention: Path | None,
    workers: int | None,
    scheduler: str | None,
    preset: str | None,
    device: str,
    as_json: bool,
    **backbone: Any,
) -> dict[str, Any]:
    """Cache a frozen ResNet's features. A second run computes only what is new or damaged.

    \b
    Example:
      pipeline extract --images coco/
    """
    from pipeline.extraction.plan import Request, auto_precision, plan_store, plan_tuned_store
    from pipeline.extraction.scan import find_images, report_failures
    from pipeline.extraction.update import extract_folder
    from pipeline.runs.folder import Run
    from pipeline.store.folder import open_folder
    from pipeline.system.console import say
    from pipeline.system.devices import claim_device

    if workers and scheduler:
        raise click.UsageError("Give --workers or --scheduler, not both.")
    found, store, cluster = find_images(images), open_folder(features), None
    where = claim_device("cpu" if scheduler else device)
    if workers or scheduler:
        from pipeline.extraction.cluster import Cluster

        cluster = Cluster(workers, scheduler, device)
    auto = cluster.precision if cluster and scheduler else partial(auto_precision, where)
    if attention is None:
        layout, weights = plan_store(Request.of(backbone, preset), found, store, auto)
    else:
        layout, weights = plan_tuned_store(backbone, preset, Run(attention), found, store, auto)
    outcome = extract_folder(found, store, layout, weights, where, cluster)
    report_failures(outcome.failed)
    result = {
        "extracted": outcome.extracted,
        "skipped": outcome.skipped,
        "failed": [failure._asdict() for failure in outcome.failed],
        "features": features,
        "seconds": outcome.seconds,
    }
    show(result, as_json, _counts(result, "Extracted") + f", {len(outcome.failed):,} failed.")
    if outcome.failed:
        sys.exit(1)
    say(f"Next: pipeline train{options.unless_default('--features', features)}")
    return result


def _counts(result: dict[str, Any], verb: str) -> str:
    done, skipped = result[verb.lower()], result["skipped"]
    return f"{verb} {done:,} images into {result['features']}; {skipped:,} were already there"
