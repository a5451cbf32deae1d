"""Train visual question answering models on cached ResNet features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.accuracy import score
    from pipeline.errors import PipelineError
    from pipeline.prediction import load_run
    from pipeline.store.reader import FeatureStore

__all__ = ["FeatureStore", "PipelineError", "load_run", "score"]

# Imported on first use, so that `pipeline --help` and scoring do not wait for torch.
_HOMES = {
    "FeatureStore": "pipeline.store.reader",
    "PipelineError": "pipeline.errors",
    "load_run": "pipeline.prediction",
    "score": "pipeline.accuracy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
