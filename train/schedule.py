"""Settings that follow from the size of the data. docs/training.md gives the evidence."""

import math
from typing import Any


def derive(settings: dict[str, Any], questions: int, through_backbone: bool) -> dict[str, Any]:
    """Fill in every setting that is None."""
    chosen = dict(settings)

    def default(key: str, value: float) -> None:
        if chosen[key] is None:
            chosen[key] = value

    largest = 128 if through_backbone else 512  # the ResNet's activations take the memory
    default("batch_size", min(largest, max(8, 2 ** round(math.log2(questions) / 2))))
    default("group_size", min(8, max(1, chosen["batch_size"] // 8)))
    steps = math.ceil(questions / chosen["batch_size"])
    default("dropout", 0.3 if questions < 100_000 else 0.1)
    default("warmup_steps", min(steps, 500))
    default("average_steps", 2 * steps)
    # Naming a number of epochs asks for exactly that many.
    default("patience", max(3, math.ceil(150 / steps)) if chosen["epochs"] is None else 0)
    default("epochs", max(20, math.ceil(600 / steps)))
    return chosen
