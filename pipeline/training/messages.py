"""What a training says about itself."""

from typing import Any

import torch

from pipeline.data import provenance
from pipeline.data.examples import Examples
from pipeline.data.splits import Splits
from pipeline.encoders.spec import Identity, describe
from pipeline.errors import differences, examples
from pipeline.models.interface import Model
from pipeline.presets import preset
from pipeline.questions.holdout import shared_groups
from pipeline.questions.table import CAUSES
from pipeline.settings import Recipe
from pipeline.system.console import say
from pipeline.training.targets import Targets


def announce(
    network: Model, recipe: Recipe, training: Examples, targets: Targets, device: torch.device
) -> None:
    model, questions = network.settings, len(targets.learnable)
    weights = sum(parameter.numel() for parameter in network.parameters())
    stop = f"{recipe.epochs} epochs"
    if recipe.patience:
        stop = f"up to {stop}, stopping after {recipe.patience} without progress on val"
    say(
        f"Training {model.model}{' with a prior' * model.prior} ({weights / 1e6:.1f}M weights, "
        f"{recipe.precision}, {device}) on {questions:,} questions about {len(training.keys):,} "
        f"images, with {network.shape.answers:,} answers ({len(training) - questions:,} questions "
        "have none of them and are left out).\n"
        f"Batches of {recipe.batch_size} with up to {recipe.group_size} questions an image; "
        f"{recipe.loss} loss; {recipe.optimizer} at {recipe.learning_rate:g} "
        f"({recipe.inner_rate:g} of that for inner layers) after {recipe.warmup_steps} warm-up "
        f"steps; dropout {model.dropout:g}, of words {model.word_dropout:g}; feature noise "
        f"{model.feature_noise:g}; weights averaged over {recipe.average_steps} steps; {stop}."
    )


def last_accuracy(epoch: dict[str, Any]) -> str:
    return "" if epoch["val_accuracy"] is None else f", val accuracy {epoch['val_accuracy']:.2f}"


def describe_splits(splits: Splits) -> dict[str, Any]:
    """Say what is held out and what leaks. Return the same for --json."""
    training, held = splits.training, splits.validation
    read = [splits.data.read(n) for n in {*splits.pooled_names, *["val"] * splits.chooses_on_val}]
    omitted = {cause: sum(split.omissions[cause] for split in read) for cause in CAUSES}
    if held is None:
        say("No val answers are left to choose an epoch by, so the last epoch is kept.")
        unknown = {"trained_on": None, "trained_on_images": None}
        return {"left_out": training.skipped, **omitted, **unknown}
    name, questions, images = held.split.name, len(held.split), len(held.images.keys)
    held_out = f"{images:,} images, with {questions:,} questions, are held out as '{name}'"
    if splits.division.folds:
        pooled = " and ".join(splits.pooled_names)
        say(
            f"The questions of {pooled} are dealt into {splits.division.folds} folds by image. "
            f"Of those that this fold trains on, {held_out} to choose the epoch."
        )
    elif not splits.chooses_on_val:
        why = "has a val without answers" if splits.data.has("val") else "has no val split"
        why = "has a val that is its test set" if splits.data.held_back else why
        say(f"{splits.data.anchor} {why}, so it is split by image: {held_out} to choose the epoch.")
    found = provenance.overlap(
        provenance.record(training.table, training.images), held.table, held.images
    )
    if note := provenance.overlap_note(found, questions, images, name):
        say(f"WARNING: this run is {note}")
    if groups := shared_groups(training.table, held.table):
        say(
            f"WARNING: {len(groups):,} groups are both trained on and in '{name}': "
            f"{examples(groups)}."
        )
    left_out = training.skipped + held.skipped * splits.chooses_on_val
    leaks = {"trained_on": found.questions, "trained_on_images": found.images}
    return {"left_out": left_out, **omitted, **leaks}


def note_other_features(identity: Identity, preset_name: str) -> None:
    """A preset sets the model. Whether the store is the paper's too was decided by `extract`."""
    has, paper = describe(identity), preset(preset_name).features
    if has["source"] == "extraction" and (changed := differences(has, has | paper)):
        say(f"These features are not the paper's (see extract --preset {preset_name}):{changed}")
