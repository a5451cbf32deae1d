"""Settings that follow from the size of the data. docs/accuracy.md gives the evidence."""

import math
from typing import Any

# Regularisation is full up to the first number of questions, and has faded out by the second.
SMALL, LARGE = 6_000, 100_000


def derive(
    settings: dict[str, Any], questions: int, locations: int, through_backbone: bool
) -> dict[str, Any]:
    """Fill in every setting that is None."""
    chosen = dict(settings)

    def default(key: str, value: float) -> None:
        if chosen[key] is None:
            chosen[key] = value

    small = min(1, max(0, math.log(LARGE / questions) / math.log(LARGE / SMALL)))
    # The ResNet's activations, or the relations of very many locations, take the memory.
    largest = 64 if locations > 1024 else 128 if through_backbone else 512
    default("batch_size", min(largest, max(8, 2 ** round(math.log2(questions) / 2))))
    batch = chosen["batch_size"]
    steps = math.ceil(questions / batch)
    default("group_size", min(8, max(1, batch // 8)))
    rate = 7e-4 + small * (2e-3 - 7e-4)  # from the relation paper's, to what small data prefers
    default("learning_rate", round(rate * min(1, batch / 64) ** 0.5, 5))
    default("dropout", round(0.1 + 0.2 * small, 2))
    default("inner_rate", round(1 - 0.8 * small, 2))
    default("word_dropout", round(0.1 * small, 2))
    default("feature_noise", round(0.5 * small, 2))
    default("warmup_steps", min(steps, 500))
    default("average_steps", min(3 * steps, 1000))
    # Naming a number of epochs asks for exactly that many.
    default("patience", max(4, math.ceil(300 / steps)) if chosen["epochs"] is None else 0)
    default("epochs", max(30, math.ceil(600 / steps)))
    return chosen
