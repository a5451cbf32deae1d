"""Train visual question answering models on cached image features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.dataset import Dataset as Dataset
    from pipeline.errors import PipelineError as PipelineError
    from pipeline.export.api import pack as pack
    from pipeline.extraction.api import extract as extract
    from pipeline.fitting.api import fit as fit
    from pipeline.inference.api import evaluate as evaluate
    from pipeline.inference.info import info as info
    from pipeline.inference.predictor import load_run as load_run
    from pipeline.models.interface import Batch as Batch
    from pipeline.models.interface import Model as Model
    from pipeline.models.interface import Output as Output
    from pipeline.models.interface import WordVectors as WordVectors
    from pipeline.scoring.accuracy import score as score
    from pipeline.store.reader import FeatureStore as FeatureStore
    from pipeline.training.api import finetune as finetune
    from pipeline.training.api import train as train

# Imported on first use, so that `pipeline --help` and scoring do not wait for torch.
_HOMES = {
    "Batch": "pipeline.models.interface",
    "Dataset": "pipeline.dataset",
    "FeatureStore": "pipeline.store.reader",
    "Model": "pipeline.models.interface",
    "Output": "pipeline.models.interface",
    "PipelineError": "pipeline.errors",
    "WordVectors": "pipeline.models.interface",
    "evaluate": "pipeline.inference.api",
    "extract": "pipeline.extraction.api",
    "finetune": "pipeline.training.api",
    "fit": "pipeline.fitting.api",
    "info": "pipeline.inference.info",
    "load_run": "pipeline.inference.predictor",
    "pack": "pipeline.export.api",
    "score": "pipeline.scoring.accuracy",
    "train": "pipeline.training.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
