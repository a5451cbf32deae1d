"""`extract`, for the command and for Python."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.encoders.encoder import auto_precision
from pipeline.errors import PipelineError
from pipeline.extraction import plan
from pipeline.extraction.request import checked
from pipeline.extraction.update import extract_folder, report_failures
from pipeline.pictures.listing import Listing, find_images
from pipeline.runs.folder import open_run
from pipeline.store.folder import open_folder
from pipeline.system.console import say
from pipeline.system.devices import choose_device, without_tf32
from pipeline.system.files import printable

PathLike = str | os.PathLike[str]


def _extract_rows(images: Any, **options: Any) -> dict[str, Any]:
    from pipeline.questions.formats.memory import saved_rows

    with saved_rows(images) as rows:
        if rows.pictures is None:
            raise PipelineError(
                "These rows hold no pictures. Give images= the folder of the files that they name."
            )
        return extract(rows.pictures, **options)


@without_tf32()
def extract(
    images: PathLike | Listing | Any,
    features: PathLike = "features.zarr",
    backbone: str | None = None,
    weights: PathLike | None = None,
    *,
    stage: int | None = None,
    size: int | None = None,
    precision: str | None = None,
    decode: str | None = None,
    range: str | tuple[float, float] | None = None,
    storage: str | None = None,
    preset: str | None = None,
    attention: PathLike | None = None,
    like: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Cache the features of the pictures that are new, and return what `--json` prints.

    `images` is a folder, a Parquet file, or rows that hold pictures, as `data=` takes them.
    A picture that cannot be used is listed under `failed`, and stops nothing.
    """
    if not isinstance(images, str | os.PathLike | Listing):
        return _extract_rows(**locals())
    options = {"backbone": backbone, "weights": weights and os.fspath(weights), "stage": stage}
    given = checked(
        options
        | {"size": size, "precision": precision, "decode": decode}
        | {"range": range, "storage": storage}
    )
    if checked({"workers": workers}) and scheduler:
        raise PipelineError("Give --workers or --scheduler, not both.")
    found = images if isinstance(images, Listing) else find_images(Path(images).expanduser())
    store, cluster = open_folder(features), None
    where = choose_device("cpu" if scheduler else device)
    if workers or scheduler:
        from pipeline.extraction.cluster import Cluster

        cluster = Cluster(workers, scheduler, device)
    auto = cluster.precision if cluster and scheduler else partial(auto_precision, where)
    if like is not None:
        plan.refuse_ignored(
            given | {"preset": preset, "attention": attention}, "--like takes all from the run"
        )
        chosen = plan.plan_like(open_run(Path(like)), store)
    elif attention is not None:
        tuned = plan.plan_tuned_store(
            given, preset, open_run(Path(attention)).first, found, store, auto
        )
        chosen = plan.Plan(*tuned, {})
    else:
        chosen = plan.plan_for(given, preset, found, store, auto)
    outcome = extract_folder(
        found, store, chosen.layout, chosen.weights, where, cluster, chosen.text
    )
    if note := found.note():
        say(note)
    report_failures(outcome.failed)
    return {
        "extracted": outcome.extracted,
        "skipped": outcome.skipped,
        "failed": [failure._asdict() for failure in outcome.failed],
        "passed_over": len(found.passed_over),
        "features": printable(os.fspath(features)),
        "seconds": outcome.seconds,
        "range": outcome.range and list(outcome.range),
    }
