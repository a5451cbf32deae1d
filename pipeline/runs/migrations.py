"""run.json as each earlier release wrote it, brought to today's form."""

from typing import Any

from pipeline.encoders.spec import migrated
from pipeline.questions.choices import EARLIER


def to_format_5(described: dict[str, Any]) -> dict[str, Any]:
    if described["format"] < 3:
        described = _to_format_3(described)
    if described["format"] == 3 and "members" not in described:
        described = described | {"answer_keys": EARLIER}
    return described | {"format": 5}  # which only added fields with defaults


def _to_format_3(old: dict[str, Any]) -> dict[str, Any]:
    model, recipe = old["model"] | {"prior": False}, old["recipe"]
    if old["format"] == 1:  # it lacks these, and was trained as with these values
        model |= {"answer_vectors": False, "word_dropout": 0.0}
        recipe |= {"inner_rate": 1.0}
    if "rule" not in old["requested"]:
        recipe |= {"rule": "auto"}
    return old | {
        "format": 3,
        "model": model,
        "recipe": recipe,
        "identity": migrated(old["identity"]),
        "data": [("", old["data"])],
        "division": {"by": "name"},
    }
