"""python -m benchmarks [PART]...: print each rate beside the stock recipes' rates."""

from pathlib import Path
from typing import Any

import click

from benchmarks import growth, stages
from benchmarks.bench import Bench
from benchmarks.shortcuts import shortcuts

PARTS = {
    part.__name__: part
    for part in (
        *(stages.extract, stages.train, stages.finetune, stages.score, stages.avx2),
        *(growth.startup, growth.commands, growth.memory, growth.dask, shortcuts),
    )
}
FOLDER = click.Path(path_type=Path)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--shared", type=FOLDER, default="../shared", help="Holds data/ and baselines/.")
@click.option("--work", type=FOLDER, default="build/benchmarks", help="For the jobs made.")
@click.option("--images", default=6000)
@click.option("--questions", default=10_000)
@click.option(
    "--weights",
    default="timm/resnet50.tv_in1k",
    help="ResNet-50's, or random. They decide how well the store compresses.",
)
def main(parts: tuple[str, ...], **options: Any) -> None:
    bench = Bench(**options)
    for part in parts or PARTS:
        PARTS[part](bench)


if __name__ == "__main__":
    main()
