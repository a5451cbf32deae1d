"""An answer as a table's row and as `ask --json`'s object. It imports nothing of ours."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """What a table's row keeps of an explanation."""

    prediction: str | None = None
    probability: float | None = None
    runner_up: str | None = None
    error: str | None = None
    unfamiliar: str = ""  # "picture", "question", or both with a space between

    def is_unsure(self, min_confidence: float) -> bool:
        """An unfamiliar input has no confidence, and so reaches no minimum."""
        sure = 0.0 if self.unfamiliar else self.probability
        return sure is not None and sure < min_confidence

    def as_row(self, min_confidence: float, calibrated: bool) -> dict[str, Any]:
        """Only a calibrated probability is a `confidence`. Any other goes under its own name."""
        is_blank = self.is_unsure(min_confidence)
        row = {
            "prediction": None if is_blank else self.prediction,
            "confidence": self.probability if calibrated and not self.unfamiliar else None,
            "runner_up": None if is_blank else self.runner_up,
            "error": self.error,
            "unfamiliar": self.unfamiliar,
        }
        return row if calibrated else row | {"probability": self.probability}


def reply(
    answers: Sequence[Mapping[str, Any]],
    calibrated: bool,
    unknown_words: Sequence[str] = (),
    unscored: Sequence[str] = (),
    unfamiliar: Sequence[str] = (),
    min_confidence: float = 0.0,
) -> dict[str, Any]:
    """`answers` has each `answer` and its `probability`, best first."""
    best = Outcome(answers[0]["answer"], answers[0]["probability"], unfamiliar=" ".join(unfamiliar))
    row = best.as_row(min_confidence, calibrated)
    return {
        "answers": answers,
        "prediction": row["prediction"],
        "confidence": row["confidence"],
        "calibrated": calibrated,
        "unfamiliar": list(unfamiliar),
        "unknown_words": list(unknown_words),
        "unscored": list(unscored),
    }


def unfamiliar_note(unfamiliar: Sequence[str]) -> str:
    what = " and the ".join(unfamiliar) + (" are" if len(unfamiliar) > 1 else " is")
    return f"The {what} unlike those that the model was trained on, so it gives no confidence."


def count_unfamiliar(rows: Iterable[Sequence[str]]) -> dict[str, int]:
    """How many `rows` have anything unfamiliar, and how many have each kind."""
    counts = Counter({"rows": 0, "picture": 0, "question": 0})
    for kinds in filter(None, rows):
        counts.update(["rows", *kinds])
    return dict(counts)


def count_note(counts: Mapping[str, int]) -> str:
    return (
        f"Unlike what the model was trained on: {counts['rows']:,} of the rows "
        f"({counts['picture']:,} by the picture, {counts['question']:,} by the question)."
    )
