"""A run may name a user's own model. Importing that runs code, so the user must have agreed."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.settings import MODELS


def _mark(run: Path, model: str) -> Path:
    """Outside the run, so that nobody can send one along with it."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = hashlib.sha256(os.fsencode(f"{model}\0{run.resolve()}")).hexdigest()
    return state / "vqa-pipeline" / "trusted" / name


def remember(run: Path, model: str) -> None:
    """The user has named this model for this run."""
    if model not in MODELS:
        with suppress(OSError, RuntimeError):  # without a home, they have to say so each time
            _mark(run, model).parent.mkdir(parents=True, exist_ok=True)
            _mark(run, model).touch()


def require_trust(run: Path, model: str, trusted: bool) -> None:
    module, _, name = model.partition(":")
    if trusted or model in MODELS or name in getattr(sys.modules.get(module), "__dict__", ()):
        return
    with suppress(OSError, RuntimeError):
        if _mark(run, model).exists():
            return
    raise PipelineError(
        f"{run} names the model {model}, and you did not train it here. Loading it would run the "
        f"code of '{module}'. If you trust that, add --trust-code (in Python, trust_code=True)."
    )
