"""`info`: a model's card, or as much of one as the files of an earlier release can tell."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.data import provenance
from pipeline.errors import PipelineError
from pipeline.inference.card import encoders, trained_date
from pipeline.inference.familiarity import KINDS
from pipeline.runs.folder import (
    BEST,
    CARD,
    EXAMPLES,
    FAMILIARITY,
    QUESTION_ONLY,
    Run,
    Saved,
    SavedModel,
    open_run,
)
from pipeline.runs.pack import read_pack
from pipeline.system.places import DEFAULT_RUN

KEYS = (
    *("version", "trained", "data", "questions", "images", "encoders"),
    *("overall", "interval", "question_only", "threshold"),
    *("rule", "answer_map", "split", "scored"),
)


def info(run: str | os.PathLike[str] = DEFAULT_RUN) -> dict[str, Any]:
    """What a run or a pack says of itself, as `--json` prints it. None marks what it cannot tell.

    It builds no model, so it runs no code of the run's.
    """
    return describe(read_pack(Path(run)) if Path(run).is_file() else open_run(Path(run)))


def describe(saved: SavedModel[Saved]) -> dict[str, Any]:
    card, answers = json.loads(saved.own(CARD)[1] or "{}"), saved.first.vocabulary()["answers"]
    if isinstance(saved.first, Run):
        card = _from_folder(saved, saved.first, card)
    temperature = saved.temperature or json.loads(saved.first.tensors(BEST)[1] or "{}").get(
        "temperature"
    )
    known = saved.own(FAMILIARITY)[0]
    return {key: card.get(key) for key in KEYS} | {
        "encoders": card.get("encoders") or encoders(saved.members),
        "model": saved.first.manifest.model.model,
        "calibrated": bool(temperature),
        "checks": [kind for kind in KINDS if f"{kind}.limit" in known],
        "answers": len(answers),
        "known_answers": answers,
        "examples": card.get("examples", []),
    }


def public_card(run: SavedModel[Saved]) -> dict[str, Any]:
    """To hand on: what the folder can tell, without its paths and its rare questions."""
    about, card = describe(run), json.loads(run.own(CARD)[1] or "{}")
    return {key: about[key] for key in KEYS} | {"data": None, "examples": card.get("examples", [])}


def _from_folder(saved: SavedModel[Saved], first: Run, card: dict[str, Any]) -> dict[str, Any]:
    """What only a run's folder holds, and what stands in for a card that it lacks."""
    found: dict[str, Any] = {"data": [link.absolute for _, link in first.manifest.data]}
    with suppress(OSError, ValueError):
        found["examples"] = json.loads((saved.path / EXAMPLES).read_bytes())
    with suppress(PipelineError):  # `report` trains it for a run of `train`
        alone = Run(saved.question_only or saved.path / QUESTION_ONLY)
        if card.get("question_only") is None and alone.is_finished():
            found["question_only"] = _best(alone.history())
    if card:
        return card | found
    seen = provenance.trained_on(saved)  # type: ignore[arg-type]
    found["questions"] = len(seen["questions" if "questions" in seen else "fingerprints"])
    found["images"] = len(seen["images"]) if "images" in seen else None
    with suppress(OSError):
        found["trained"] = trained_date(first)
    if len(saved.members) == 1:  # the score of a sum of several was not kept
        found |= {"overall": _best(first.history()), "split": "val"}
    return found


def _best(history: Sequence[dict[str, Any]]) -> float | None:
    return max((e["val_accuracy"] for e in history if e["val_accuracy"] is not None), default=None)
