"""The one exception that users see, and helpers that word its messages."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any


class PipelineError(Exception):
    """A problem that the user can mend. The message names the cause and the mend."""


class OtherStoreError(PipelineError):
    """A store cannot take these pictures with these settings, and another one could."""


class StoreNeededError(PipelineError):
    """A run's store is gone or out of date. The pictures themselves would do for scoring."""


class MissingPicturesError(PipelineError):
    """Questions ask about pictures that are not there. The mend depends on the command."""

    def __init__(self, problem: str, mend: str, skippable: bool) -> None:
        super().__init__(problem, mend, skippable)
        self.problem, self.mend, self.skippable = problem, mend, skippable

    def __str__(self) -> str:
        skip = ", or leave them out with --skip-missing" * self.skippable
        return f"{self.problem} {self.mend}{skip}."


def examples(items: Collection[object], most: int = 5) -> str:
    """List the first few items, and count the rest."""
    shown = ", ".join(str(item) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def unknown(kind: str, name: str, known: Iterable[str]) -> PipelineError:
    """Refuse a misspelt name, suggesting the nearest."""
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return PipelineError(f"Unknown {kind} '{name}'. {hint}")


def differences(has: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """One indented line for each key whose values differ; empty when none does."""
    return "".join(
        f"\n  {key}: has {has.get(key)}, asked for {wanted.get(key)}"
        for key in {**has, **wanted}
        if has.get(key) != wanted.get(key)
    )
