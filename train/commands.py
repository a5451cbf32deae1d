"""train and finetune. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

from pipeline import options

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

    from train.ranks import joined
    from train.session import train_run

    with joined(device) as ranks:
        result = train_run(run, requested, data, features, ranks)
    following = f"pipeline eval --split val{options.unless_default('--run', run)}"
    return _report(result, as_json, following) if ranks.leads else result


@click.command()
@options.backbone
@click.option("--blocks", help="Where self-attention goes: STAGES:BLOCKS.  [default: 3:2,4,6]")
@click.option("--modulation", type=click.Choice(["none", "gamma", "beta"]), help="[default: none]")
@options.storage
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

    from extract.request import Request
    from train.ranks import joined
    from train.session import finetune_run

    with joined(device) as ranks:
        result = finetune_run(run, requested, data, images, Request.of(rest, preset), ranks)
    given = options.unless_default
    following = f"pipeline eval --split val{given('--run', run)}"
    if requested.get("modulation", "none") == "none":
        following += f", or pipeline extract{given('--images', images)}{given('--attention', run)}"
    return _report(result, as_json, following) if ranks.leads else result


def _report(result: dict[str, Any], as_json: bool, following: str) -> dict[str, Any]:
    from pipeline.console import say

    best = result["epochs"][result["best_epoch"] - 1]
    text = f"{result['run']}: kept epoch {best['epoch']} of {len(result['epochs'])}"
    text += "." if best["val_accuracy"] is None else f", val accuracy {best['val_accuracy']:.2f}."
    if "gamma" in result:
        gammas = ", ".join(f"{gamma:+.4f} in {block}" for block, gamma in result["gamma"].items())
        text += f"\nSelf-attention has {result['attention_parameters']:,} weights; γ is {gammas}."
    options.show(result, as_json, text)
    say(f"Next: {following}")
    return result
