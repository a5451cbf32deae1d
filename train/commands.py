"""train, finetune and ablate. Heavy imports wait until a command runs."""

from pathlib import Path
from typing import Any

import click

import pipeline
from pipeline.cli import encoder_options, options
from pipeline.system.process import tune_memory

assignments = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="One setting, from docs/settings.md. May be repeated.",
)
seed = click.option("--seed", type=int, help="[default: 0]")
folds = click.option("--folds", type=click.IntRange(2), metavar="K", help="Cross-validate.")
training = options.together(
    options.questions,
    options.reading,
    options.skip_missing,
    options.preset,
    click.option("--config", type=options.PATH, metavar="FILE.toml", help="A file of settings."),
    assignments,
    click.option("--epochs", type=int, help="Train exactly this many, in all.  [default: derived]"),
    seed,
    options.device,
    options.as_json,
)


@click.command()
@options.features(None)
@options.run()
@folds
@training
def train(as_json: bool, **given: Any) -> dict[str, Any]:
    """Train a model on cached features. The same command continues a run that was stopped.

    \b
    Example:
      pipeline train --run runs/small-k --set top_k=60
    """
    from pipeline.settings import gather

    gather(given["preset"], given["config"], given["settings"])  # refuses before torch loads
    tune_memory()
    result = pipeline.train(**given)
    if "folds" in result:
        from pipeline.training.folds import folds_table

        return _show(result, as_json, folds_table(result), None)
    following = f"pipeline eval{options.unless_default('--run', given['run'])}"
    return _show(result, as_json, _outcome(result), following)


@click.command()
@encoder_options.backbone
@click.option("--blocks", help="Where self-attention goes: STAGES:BLOCKS.  [default: 3:2,4,6]")
@click.option("--modulation", type=click.Choice(["none", "gamma", "beta"]), help="[default: none]")
@encoder_options.storage
@options.run("runs/attention")
@training
def finetune(as_json: bool, **given: Any) -> dict[str, Any]:
    """Train self-attention inside the frozen ResNet, with a model on top.

    \b
    Example:
      pipeline finetune --images coco/ --backbone resnet34 --blocks 3:2,4,6
    """
    from pipeline.runs.folder import Run

    tune_memory()
    result, run, option = pipeline.finetune(**given), given["run"], options.unless_default
    following, tuning = f"pipeline eval{option('--run', run)}", Run(run).manifest.tuning
    if tuning is not None and tuning.modulation == "none":
        store = " --features tuned.zarr" if Path(options.DEFAULT_STORE).exists() else ""
        following += f"\n  or: pipeline extract{option('--images', given['images'])}"
        following += f"{option('--attention', run)}{store}"
    return _show(result, as_json, _outcome(result), following)


def _outcome(result: dict[str, Any]) -> str:
    from pipeline.questions.table import CAUSES

    best = result["epochs"][result["best_epoch"] - 1]
    text = f"{result['run']}: kept epoch {best['epoch']} of {len(result['epochs'])}"
    text += "." if best["val_accuracy"] is None else f", val accuracy {best['val_accuracy']:.2f}."
    if result["answer_map"]:
        text += f" Answers are merged by {result['answer_map']}."
    if result["left_out"]:
        text += f" {result['left_out']:,} questions were left out for missing pictures."
    for key, cause in CAUSES.items():
        text += f" {result[key]:,} that {cause} were left out." * bool(result[key])
    if "gamma" in result:
        gammas = ", ".join(f"{gamma:+.4f} in {block}" for block, gamma in result["gamma"].items())
        text += f"\nSelf-attention has {result['attention_parameters']:,} weights; γ is {gammas}."
    return text


def _show(result: dict[str, Any], as_json: bool, text: str, then: str | None) -> dict[str, Any]:
    from pipeline.system.console import say
    from pipeline.system.process import leads

    if leads():
        options.show(result, as_json, text)
        if then:
            say(f"Next: {then}")
    return result


@click.command()
@click.argument("table", metavar="TABLE|FILE.toml")
@click.option("--seeds", type=click.IntRange(1), default=3, help="How many.  [default: 3]")
@options.split
@options.features(None)
@click.option("--images", type=options.PATH, metavar="DIR", help="For variants with an encoder.")
@click.option(
    "--runs",
    type=options.PATH,
    metavar="DIR",
    default="runs/ablate",
    help="Where the runs, the CSV and the plot go.  [default: runs/ablate]",
)
@training
def ablate(
    table: str,
    seeds: int,
    split: str | None,
    features: str | None,
    images: Path | None,
    runs: Path,
    data: tuple[str, ...],
    columns: str | None,
    splits: str | None,
    answer_keys: str | None,
    answer_map: Path | None,
    skip_missing: bool,
    preset: str | None,
    config: Path | None,
    settings: tuple[str, ...],
    device: str,
    as_json: bool,
    **named: int | None,
) -> None:
    """Train a table of variants over several seeds, and compare each with the first.

    The built-in tables are table1, table2 and figure4 of the relation paper, and attention1 and
    attention2 of the self-attention paper.

    \b
    Example:
      pipeline ablate table2 --seeds 3
    """
    from pipeline.settings import gather
    from pipeline.system.outputs import check_output, writing
    from train.variants import load_table

    variants = load_table(table, preset, gather(None, config, settings, **named), features)
    files = [runs / f"{Path(table).stem}.{kind}" for kind in ("csv", "png")]

    from pipeline.data.options import DataOptions
    from train import ablation_table
    from train.ablation import Ablation

    for file in files:
        if not ablation_table.is_earlier_output(file):
            check_output(file, "an ablation", "--runs")
    questions = DataOptions(data, columns, skip_missing, answer_keys, splits, answer_map)
    rows = Ablation(runs, questions, images, split or "val", seeds, device).run(variants)
    for file, write in zip(
        files, (ablation_table.write_csv, ablation_table.write_plot), strict=True
    ):
        with writing(file, "an ablation") as partial:
            write(partial, rows)
    note = "" if Path(table).is_file() else "Published figures are the paper's, on VQA's val. "
    text = f"{ablation_table.as_table(rows)}\n{note}Wrote {files[0]} and {files[1]}."
    options.show({"variants": rows, "csv": str(files[0]), "plot": str(files[1])}, as_json, text)
