"""Every kind of run, as small as it can be, for tests that must hold for all of them."""

from pathlib import Path
from typing import NamedTuple

from tests.support.project import SMALL, TINY, ok, settings

# Enough for every weight to matter, and too little for every answer to be certain.
STEPS = settings(learning_rate=0.01, warmup_steps=0, average_steps=0, batch_size=16, epochs=3)


class Kind(NamedTuple):
    command: str
    options: list
    encoder: str | None = None  # a key of the fixture `tiny`; else a ResNet


def _tuned(modulation):
    return Kind("finetune", ["--blocks", "2:2", *settings(modulation=modulation), *NARROW])


def _light(encoder, glimpses):
    return Kind("train", settings(glimpses=glimpses), encoder)


NARROW = settings(word_vectors="none", classifier_width=32)
OWN = {"model": "examples.stacked_attention:StackedAttention", "model.width": 16}
KINDS = {
    "relation": Kind("train", SMALL),
    "updown": Kind("train", [*NARROW, *settings(model="updown")]),
    "binary": Kind("train", [*NARROW, *settings(model="updown", loss="binary")]),
    "question-only": Kind("train", [*SMALL, *settings(image="false")]),
    "own": Kind("train", settings(word_vectors="none", **OWN)),
    **{f"attention-{name}": _tuned(name) for name in ("none", "gamma", "beta")},
    **{f"{name}-glimpses": _light(name, "true") for name in ("siglip", "blip", "dinov2")},
    **{f"{name}-summary": _light(name, "false") for name in ("siglip", "blip", "dinov2")},
    "fit": Kind("fit", [], "siglip"),
    "fit-best": Kind("fit", ["--best"], "siglip"),
}


def train_kind(name, tiny, *more, precision="fp32"):
    """Make runs/NAME in the current folder, which has `write_project`'s files, and return it.

    `tiny` is that fixture. Every command is given `more`, such as a --device. `precision` is
    that of both the model and the encoder.
    """
    (command, options, encoder), run = KINDS[name], Path("runs", name)
    network = ["--weights", tiny[encoder]] if encoder else TINY
    encoding, options = ["--images", "images", *network, "--precision", precision], [*options]
    if encoder:
        options += settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32)
    if command == "fit":
        options += [*encoding, *(["--blip-weights", tiny["blip"]] if "--best" in options else [])]
    elif command == "finetune":
        options += encoding
    else:
        store = ["--features", f"{encoder or 'resnet'}-{precision}.zarr"]
        ok("extract", *encoding, *store, *more)
        options += store
    ok(command, *options, *STEPS, *settings(precision=precision), "--run", run, *more)
    return run
