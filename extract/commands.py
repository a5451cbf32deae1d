"""extract, verify, import and export. Heavy imports wait until a command runs."""

import sys
from pathlib import Path
from typing import Any

import click

from pipeline import options
from pipeline.options import PATH, show


@click.command()
@options.backbone
@options.features()
@options.storage
@click.option("--attention", type=PATH, metavar="RUN", help="Use a finetune run's self-attention.")
@options.preset
@options.device
@options.as_json
def extract(
    images: Path,
    features: str,
    attention: Path | None,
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
    from extract.extraction import extract_folder
    from extract.request import Request, plan_store, plan_tuned_store
    from extract.scan import find_images, report_failures
    from pipeline.console import say
    from pipeline.hardware import claim_device
    from pipeline.run import Run

    found, store, where = find_images(images), Path(features), claim_device(device)
    if attention is None:
        layout, weights = plan_store(Request.of(backbone, preset), store, where)
    else:
        layout, weights = plan_tuned_store(backbone, preset, Run(attention), store, where)
    outcome = extract_folder(found, store, layout, weights, where)
    report_failures(outcome.failed)
    result = {
        "extracted": outcome.extracted,
        "skipped": outcome.skipped,
        "failed": [failure._asdict() for failure in outcome.failed],
        "features": features,
    }
    show(result, as_json, _counts(result, "Extracted") + f", {len(outcome.failed):,} failed.")
    if outcome.failed:
        sys.exit(1)
    say(f"Next: pipeline train{options.unless_default('--features', features)}")
    return result


def _counts(result: dict[str, Any], verb: str) -> str:
    done, skipped = result[verb.lower()], result["skipped"]
    return f"{verb} {done:,} images into {result['features']}; {skipped:,} were already there"


@click.command()
@options.features()
@options.as_json
def verify(features: str, as_json: bool) -> None:
    """Check every byte of a store against its checksums. Changes nothing.

    \b
    Example:
      pipeline verify --features features.zarr
    """
    from extract.verification import verify_store
    from pipeline.store.layout import MEND

    result = verify_store(Path(features))
    lines = [f"{features}: {result['images']:,} images in {result['shards']:,} sound shards."]
    lines += [f"Damaged: {problem}" for problem in result["damaged"]]
    if result["unfinished"]:
        lines.append(f"{result['unfinished']:,} images have no features.")
    show(result, as_json, "\n".join(lines if result["ok"] else [*lines, MEND]))
    if not result["ok"]:
        sys.exit(1)


@click.command("import")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@options.features()
@options.storage
@click.option(
    "--max-boxes",
    type=click.IntRange(1, 10_000),
    default=100,
    help="The most boxes that an image of a TSV may have.  [default: 100]",
)
@options.as_json
def import_(
    files: tuple[Path, ...], features: str, storage: str, max_boxes: int, as_json: bool
) -> None:
    """Stream bottom-up TSV (original or LXMERT's) or pytorch-vqa's HDF5 into a store.

    \b
    Example:
      pipeline import train2014_obj36.tsv val2014_obj36.tsv --features bottom-up.zarr
    """
    from extract.importing import import_files
    from pipeline.console import say

    imported, skipped = import_files(files, Path(features), storage, max_boxes)
    result = {"imported": imported, "skipped": skipped, "features": features}
    show(result, as_json, _counts(result, "Imported") + ".")
    say(f"Next: pipeline train{options.unless_default('--features', features)}")


@click.command()
@click.argument("file", type=PATH)
@options.features()
@options.as_json
def export(file: Path, features: str, as_json: bool) -> None:
    """Write a store as pytorch-vqa's HDF5: float16 `features` (N, C, H, W) and int32 `ids`.

    \b
    Example:
      pipeline export resnet-14x14.h5
    """
    from extract.hdf5 import export_hdf5
    from pipeline.store.reader import FeatureStore

    count = export_hdf5(FeatureStore.open(features), file)
    show({"exported": count, "file": str(file)}, as_json, f"Exported {count:,} images to {file}.")
