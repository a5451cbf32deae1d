"""verify, import, export and download. Heavy imports wait until a command runs."""

import re
import sys
from pathlib import Path

import click

from pipeline.cli import encoder_options, options
from pipeline.cli.options import PATH, show
from pipeline.system.console import counted, say
from pipeline.system.shell import quoted


@click.command()
@options.features()
@click.option(
    "--drop-damaged",
    is_flag=True,
    help="Give up the damaged shards, so that the next extract or import makes them again.",
)
@options.as_json
def verify(features: str, drop_damaged: bool, as_json: bool) -> None:
    """Check every byte of a store against its checksums.

    \b
    Example:
      pipeline verify --features features.zarr
    """
    from extract.verification import verify_store
    from pipeline.store.folder import open_folder
    from pipeline.store.layout import MEND
    from pipeline.store.reader import checksum_advice

    store = open_folder(features)
    result = verify_store(store, drop_damaged)
    images, shards = counted(result["images"], "image"), counted(result["shards"], "sound shard")
    lines = [f"{features}: {images} in {shards}."]
    lines += [f"Damaged: {problem}" for problem in result["damaged"]]
    if result["unfinished"]:
        lines.append(f"{counted(result['unfinished'], 'image has', 'images have')} no features.")
    if not result["ok"]:
        hidden = any(re.match("shard .* checksum", problem) for problem in result["damaged"])
        result["mend"] = checksum_advice(store) if hidden and not drop_damaged else MEND
        lines.append(result["mend"])
    show(result, as_json, "\n".join(lines))
    if not result["ok"]:
        sys.exit(1)


@click.command("import")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@options.features()
@encoder_options.storage
@click.option(
    "--max-boxes",
    type=click.IntRange(1, 10_000),
    default=100,
    help="The most boxes that an image of a TSV may have.  [default: 100]",
)
@click.option("--like", metavar="STORE", help="Take them to be from the same detector as these.")
@options.as_json
def import_(
    files: tuple[Path, ...],
    features: str,
    storage: str,
    max_boxes: int,
    like: str | None,
    as_json: bool,
) -> None:
    """Stream bottom-up TSV (original or LXMERT's) or pytorch-vqa's HDF5 into a store.

    \b
    Example:
      pipeline import train2014_obj36.tsv val2014_obj36.tsv --features bottom-up.zarr
    """
    from extract.importing import import_files
    from pipeline.store.folder import open_folder

    store, other = open_folder(features), open_folder(like) if like else None
    imported, skipped = import_files(files, store, storage, max_boxes, other)
    result = {"imported": imported, "skipped": skipped, "features": features}
    text = f"Imported {counted(imported, 'image')} into {features}"
    show(result, as_json, f"{text}; {counted(skipped, 'was', 'were')} already there.")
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
    text = f"Exported {counted(count, 'image')} to {file}."
    show({"exported": count, "file": str(file)}, as_json, text)


@click.command()
@click.argument("dataset", type=click.Choice(["vqa2", "vqa1"]))
@click.option(
    "--split",
    "splits",
    multiple=True,
    type=click.Choice(["train", "val", "test"]),
    default=["train", "val"],
    help="May be repeated.  [default: train and val]",
)
@click.option("--folder", type=PATH, default=".", help="Where vqa/ and coco/ go.  [default: .]")
@click.option("--no-images", is_flag=True, help="Questions and annotations only.")
@click.option("--mirror", metavar="URL", help="A server that holds the same zip files.")
@options.as_json
def download(
    dataset: str,
    splits: tuple[str, ...],
    folder: Path,
    no_images: bool,
    mirror: str | None,
    as_json: bool,
) -> None:
    """Fetch VQA's questions and annotations into vqa/, and COCO's images into coco/.

    If vqa/ holds the other version, the questions go into vqa1/ or vqa2/.

    \b
    Example:
      pipeline download vqa2 --split train --split val
    """
    from extract.downloads import archives, download_all, questions_folder

    into = questions_folder(dataset, folder)
    wanted = archives(dataset, into, splits, not no_images, mirror)
    fetched = download_all(wanted, folder)
    skipped = len(wanted) - len(fetched)
    text = f"Unpacked {counted(len(fetched), 'archive')} into {folder}; "
    text += f"{counted(skipped, 'was', 'were')} already there."
    result = {"downloaded": fetched, "skipped": skipped, "folder": str(folder)}
    show(result | {"data": str(folder / into)}, as_json, text)
    if into != "vqa":
        say(f"vqa/ holds the other version. Train on this one with --data {quoted(folder / into)}.")
    say(f"Next: pipeline extract{options.unless_default('--images', folder / 'coco')}")
