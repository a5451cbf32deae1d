"""From what a user asked for to whole settings. docs/settings.md gives each default's reason."""

import math
from typing import Any, NamedTuple

import torch

from pipeline.errors import PipelineError, examples
from pipeline.models.catalogue import check_arguments, model_class
from pipeline.models.top_down import TopDownModel
from pipeline.settings import FIELDS, Asked, AttentionSettings, ModelSettings, Recipe

# Regularisation is full up to the first number of questions, and has faded out by the second.
SMALL, LARGE = 6_000, 100_000
MAX_RELATED = 4096


class Facts(NamedTuple):
    """What the defaults depend on."""

    questions: int
    locations: int = 196
    through_backbone: bool = False
    pretrained: bool = False  # a vision transformer's features, not a ResNet's or imported ones
    knows_text: bool = False
    precision: str = "fp32"


def resolve(asked: Asked, facts: Facts) -> tuple[ModelSettings, Recipe]:
    name = asked.given.get("model") or _model_for(asked, facts)
    derived = {"model": name, "precision": facts.precision} | _by_size(asked, facts, name)
    whole = Asked(derived | asked.given)
    prior = facts.knows_text and whole.model.image and whole.model.prior
    if asked.given.get("prior") and not prior and "prior" not in asked.loose:
        raise PipelineError(
            "A prior needs the image, and a store whose encoder knows text, such as one made with "
            "--backbone siglip. Leave prior=true out."
        )
    whole |= Asked({"prior": prior})
    _check(asked, whole.model, facts)
    return whole.model, whole.recipe


def _model_for(asked: Asked, facts: Facts) -> str:
    """The light model suits pretrained features, unless a setting speaks of another model."""
    light = not asked.given.keys() & unused(ModelSettings(model="light"))
    return "light" if facts.pretrained and light else "relation"


def _by_size(asked: Asked, facts: Facts, model: str) -> dict[str, Any]:
    questions, usual = max(1, facts.questions), model_class(model).defaults
    small = min(1, max(0, math.log(LARGE / questions) / math.log(LARGE / SMALL)))
    # The ResNet's activations, or the relations of very many locations, take the memory.
    largest = 64 if facts.locations > 1024 else 128 if facts.through_backbone else 512
    near_root = usual.batch_factor * 2 ** round(math.log2(questions) / 2)
    batch = asked.given.get("batch_size") or min(largest, max(8, near_root))
    steps = math.ceil(questions / batch)
    rate = 7e-4 + small * (2e-3 - 7e-4)  # from the relation paper's, to what small data prefers
    rate *= usual.rate_factor
    return {
        "classifier_width": usual.classifier_width,
        "batch_size": batch,
        "group_size": min(8, max(1, batch // 8)),
        "learning_rate": round(rate * min(1, batch / (64 * usual.batch_factor)) ** 0.5, 5),
        "dropout": round(0.1 + (usual.dropout - 0.1) * small, 2),
        "inner_rate": round(1.0 - (1 - usual.inner_rate) * small, 2),
        "word_dropout": round(0.1 * small, 2),
        "feature_noise": round(0.5 * small, 2),
        "warmup_steps": min(steps, 500),
        "average_steps": min(3 * steps, 1000),
        # Naming a number of epochs asks for exactly that many.
        "patience": 0
        if "epochs" in asked.given
        else max(usual.patience, math.ceil(300 / usual.batch_factor / steps)),
        "epochs": max(30, math.ceil(900 / steps)),
    }


def threads_for(model: ModelSettings, recipe: Recipe, device: torch.device) -> int:
    threads, each = torch.get_num_threads(), model_class(model.model).defaults.questions_per_thread
    if not each or device.type != "cpu":
        return threads
    return max(1, min(threads // 2, recipe.batch_size // each))


def unused(model: ModelSettings) -> set[str]:
    """The settings that would change nothing in this model."""
    kind = model_class(model.model)
    reads = {"model", "prior", *kind.reads}
    keys = {key for key, (group, _) in FIELDS.items() if group is ModelSettings} - reads
    if "sentences" in kind.inputs:
        keys = keys - {"sentence_encoder"} | {"word_vectors"}
    if not model.visual_relations:
        keys.add("top_k")
    if not model.scales:
        keys |= {"masked_attention", "attentive_pooling"}
    if not (model.scales and model.masked_attention):
        keys |= {"word_positions", "fusion_gate"}
    return keys


def unused_in_attention(attention: AttentionSettings) -> set[str]:
    return set() if attention.modulation == "gamma" else {"gamma_sigmoid", "gamma_zero"}


def _check(asked: Asked, model: ModelSettings, facts: Facts) -> None:
    check_arguments(model)
    idle = unused(model) | unused_in_attention(asked.attention)
    if ignored := sorted(asked.given.keys() & idle - asked.loose):
        raise PipelineError(
            f"With these settings the model '{model.model}' would ignore {examples(ignored)}. "
            "Leave that out, or choose another with --set model=NAME."
        )
    if facts.through_backbone and not issubclass(model_class(model.model), TopDownModel):
        raise PipelineError("`finetune` trains under model=updown or model=relation only.")
    related = model.model == "relation" and model.visual_relations and model.image
    if related and facts.locations > MAX_RELATED:
        raise PipelineError(
            f"Visual relations compare every pair of locations, and {facts.locations:,} are past "
            f"the limit of {MAX_RELATED:,}. Extract a later --stage or a smaller --size, or "
            "--set visual_relations=false."
        )
