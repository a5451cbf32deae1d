"""train, finetune and ablate. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import encoder_options, options

settings = options.together(
    options.data,
    options.preset,
    click.option("--config", type=options.PATH, metavar="FILE.toml", help="A file of settings."),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="One setting, from docs/training.md. May be repeated.",
    ),
    click.option("--epochs", type=int, help="Train exactly this many, in all.  [default: derived]"),
    click.option("--seed", type=int, help="[default: 0]"),
    options.device,
    options.as_json,
)


@click.command()
@options.features(None)
@options.run()
@settings
def train(
    features: str | None,
    run: Path,
    data: Path | None,
    preset: str | None,
    config: Path | None,
    assignments: tuple[str, ...],
    device: str,
    as_json: bool,
    **named: int | None,
) -> dict[str, Any]:
    """Train a model on cached features. The same command continues a run that was stopped.

    \b
    Example:
      pipeline train --run runs/small-k --set top_k=60
    """
    from pipeline.settings import gather

    requested = gather(preset, config, assignments, **named)

    from pipeline.training.distributed import joined
    from pipeline.training.train import note_other_features, train_run

    with joined(device) as ranks:
        result = train_run(run, requested, data, features, ranks)
        if preset is not None:
            note_other_features(run, preset)
    following = f"pipeline eval --split val{options.unless_default('--run', run)}"
    return _report(result, as_json, following) if ranks.leads else result


@click.command()
@encoder_options.backbone
@click.option("--blocks", help="Where self-attention goes: STAGES:BLOCKS.  [default: 3:2,4,6]")
@click.option("--modulation", type=click.Choice(["none", "gamma", "beta"]), help="[default: none]")
@encoder_options.storage
@options.run("runs/attention")
@settings
def finetune(
    images: Path,
    run: Path,
    data: Path | None,
    preset: str | None,
    config: Path | None,
    assignments: tuple[str, ...],
    device: str,
    as_json: bool,
    **rest: Any,
) -> dict[str, Any]:
    """Train self-attention inside the frozen ResNet, with a model on top.

    \b
    Example:
      pipeline finetune --images coco/ --backbone resnet34 --blocks 3:2,4,6
    """
    from pipeline.settings import gather

    named = {key: rest.pop(key) for key in ("blocks", "modulation", "epochs", "seed")}
    requested = gather(preset, config, assignments, **named)

    from pipeline.extraction.plan import Request
    from pipeline.training.distributed import joined
    from pipeline.training.train import finetune_run

    with joined(device) as ranks:
        result = finetune_run(run, requested, data, images, Request.of(rest, preset), ranks)
    given = options.unless_default
    following = f"pipeline eval --split val{given('--run', run)}"
    if requested.get("modulation", "none") == "none":
        following += f", or pipeline extract{given('--images', images)}{given('--attention', run)}"
    return _report(result, as_json, following) if ranks.leads else result


def _report(result: dict[str, Any], as_json: bool, following: str) -> dict[str, Any]:
    from pipeline.system.console import say

    best = result["epochs"][result["best_epoch"] - 1]
    text = f"{result['run']}: kept epoch {best['epoch']} of {len(result['epochs'])}"
    text += "." if best["val_accuracy"] is None else f", val accuracy {best['val_accuracy']:.2f}."
    if "gamma" in result:
        gammas = ", ".join(f"{gamma:+.4f} in {block}" for block, gamma in result["gamma"].items())
        text += f"\nSelf-attention has {result['attention_parameters']:,} weights; γ is {gammas}."
    options.show(result, as_json, text)
    say(f"Next: {following}")
    return result


@click.command()
@click.argument("table", metavar="table1|table2|figure4|FILE.toml")
@click.option("--seeds", type=click.IntRange(1), default=3, help="How many.  [default: 3]")
@options.split
@options.features(None)
@click.option(
    "--runs",
    type=options.PATH,
    metavar="DIR",
    default="runs/ablate",
    help="Where the runs, the CSV and the plot go.  [default: runs/ablate]",
)
@settings
def ablate(
    table: str,
    seeds: int,
    split: str,
    features: str | None,
    runs: Path,
    data: Path | None,
    preset: str | None,
    config: Path | None,
    assignments: tuple[str, ...],
    device: str,
    as_json: bool,
    **named: int | None,
) -> None:
    """Train a table of variants over several seeds, and compare each with the first.

    \b
    Example:
      pipeline ablate table2 --seeds 3
    """
    from pipeline.settings import gather
    from train.variants import load_table

    shared, variants = load_table(table)
    shared = gather(preset, None, []) | shared | gather(None, config, assignments, **named)

    from pipeline.system.devices import claim_device
    from pipeline.training.distributed import Ranks
    from train import ablation

    first, ranks = shared.get("seed", 0), Ranks(claim_device(device))
    chosen = range(first, first + seeds)
    rows = ablation.run_table(variants, shared, chosen, runs, split, data, features, ranks)
    sheet, plot = (runs / f"{Path(table).stem}.{kind}" for kind in ("csv", "png"))
    ablation.write_csv(sheet, rows)
    ablation.write_plot(plot, rows)
    note = "" if table.endswith(".toml") else "Published figures are the paper's, on VQA v1 val. "
    text = f"{ablation.as_table(rows)}\n{note}Wrote {sheet} and {plot}."
    options.show({"variants": rows, "csv": str(sheet), "plot": str(plot)}, as_json, text)
