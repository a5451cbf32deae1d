"""python -m benchmarks [PART]...: print each rate beside the stock recipes' rates."""

from pathlib import Path
from typing import Any

import click

from benchmarks import (
    answering,
    cluster,
    extraction,
    full_size,
    growth,
    release,
    shortcuts,
    training,
)
from benchmarks.bench import Bench
from pipeline.encoders.defaults import BLIP, DEFAULT_SOURCES, SIGLIP

USUAL = (
    *(extraction.resnet, extraction.siglip, extraction.phone, extraction.update),
    *(training.train, training.startup, answering.blip, answering.ask, growth.commands),
)
LONGER = (
    *(extraction.encoders, training.evaluate, training.finetune, training.score),
    *(
        growth.stages,
        growth.memory,
        full_size.full,
        cluster.dask,
        shortcuts.shortcuts,
        release.release,
        release.fit,
        release.best,
    ),
)
PARTS = {part.__name__: part for part in (*USUAL, *LONGER)}
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)


def _listed(title: str, parts: tuple[Any, ...]) -> str:
    lines = (f"  {part.__name__:<10} {part.__doc__.splitlines()[0]}" for part in parts)
    return "\n".join(["\b", title, *lines])


@click.command(epilog=f"{_listed('Run by default:', USUAL)}\n\n{_listed('On request:', LONGER)}")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)), metavar="[PART]...")
@click.option("--photos", "originals", type=FOLDER, help="Any photos. Without it, some are drawn.")
@click.option(
    "--data",
    "real",
    type=FOLDER,
    help="train.csv and val.csv (image, question, answer) about --photos.",
)
@click.option("--images", type=COUNT, help="Replaces each part's own number of pictures.")
@click.option("--questions", type=COUNT, help="Replaces each part's own number of questions.")
@click.option("--repeats", type=COUNT, default=3, show_default=True, help="Runs behind each range.")
@click.option("--work", type=Path, default="build/benchmarks", help="For the jobs that are made.")
@click.option("--weights", default="timm/resnet50.tv_in1k", help="ResNet-50's, or random.")
@click.option("--siglip", default=DEFAULT_SOURCES[SIGLIP], help="SigLIP's name or folder.")
@click.option("--blip", default=DEFAULT_SOURCES[BLIP], help="BLIP's name or folder.")
@click.option("--set", "settings", multiple=True, help="Passed on to each training.")
@click.option(
    "--against", type=FOLDER, help="A checkout of another release, for release, fit and best."
)
@click.option("--avx2", is_flag=True, help="Hold a newer processor to AVX2, as many laptops are.")
def main(parts: tuple[str, ...], **options: Any) -> None:
    """Time real commands, with their defaults, beside the stock recipes."""
    if options["real"] and not options["originals"]:
        raise click.UsageError("--data needs --photos, the pictures that it asks about.")
    bench = Bench(**options)
    bench.describe()
    for part in [PARTS[name] for name in parts] or USUAL:
        part(bench)


if __name__ == "__main__":
    main()
