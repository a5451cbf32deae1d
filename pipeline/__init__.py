"""Train visual question answering models on cached ResNet features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.errors import PipelineError
    from pipeline.runs.predictor import load_run
    from pipeline.scoring.accuracy import score
    from pipeline.store.reader import FeatureStore

__all__ = ["FeatureStore", "PipelineError", "load_run", "score"]

# Imported on first use, so that `pipeline --help` and scoring do not wait for torch.
_HOMES = {
    "FeatureStore": "pipeline.store.reader",
    "PipelineError": "pipeline.errors",
    "load_run": "pipeline.runs.predictor",
    "score": "pipeline.scoring.accuracy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
