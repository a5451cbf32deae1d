"""The run folder: all that is needed to continue a training, or to answer with its model."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from pipeline.encoders.spec import Identity
from pipeline.errors import PipelineError
from pipeline.settings import AttentionSettings, ModelSettings, Recipe
from pipeline.system.files import write_json

FORMAT = 2
# The settings that format 1 lacks, at the values that it was trained with.
IMPLIED = {"model": {"answer_vectors": False, "word_dropout": 0.0}, "recipe": {"inner_rate": 1.0}}
MANIFEST, VOCABULARY, METRICS = "run.json", "vocabulary.json", "metrics.jsonl"
BEST, LAST, WORD_VECTORS = "best.safetensors", "last.safetensors", "word_vectors.safetensors"
BACKBONE, TRAINED_ON, CACHE = "backbone.safetensors", "trained_on.safetensors", "cache.zarr"


class Link(msgspec.Struct, frozen=True):
    """A path that still holds when the run moves alone, or together with its project."""

    absolute: str
    relative: str

    @classmethod
    def to(cls, target: Path, run: Path) -> "Link":
        absolute = os.path.abspath(target)  # noqa: PTH100 (links in the path are kept)
        return cls(absolute, os.path.relpath(absolute, run.absolute()))

    def follow(self, run: Path) -> Path:
        near = Path(os.path.normpath(run / self.relative))
        return near if near.exists() else Path(self.absolute)


class Tuning(AttentionSettings, frozen=True):
    """Self-attention in the blocks between the cache's cut and the end of `stage`."""

    stage: int = 3
    weights_source: str = ""


class Manifest(msgspec.Struct, frozen=True):
    """run.json. Whatever was derived is frozen here, so a resumed run is the same run."""

    format: int
    model: ModelSettings
    recipe: Recipe
    tuning: Tuning | None
    requested: list[str]  # the settings that the user gave
    identity: Identity  # of the store
    backbone_hash: str | None  # of backbone.safetensors
    word_units: int
    data_hash: str
    data: Link
    store: Link | str  # a string is an object storage address


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_run(path):
            raise PipelineError(
                f"There is no run at {path}. Make one with `pipeline train`, or name yours with "
                "--run."
            )
        described = self.read_json(MANIFEST)
        try:
            if described["format"] > FORMAT:
                raise PipelineError(
                    f"{path} has run format {described['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade vqa-pipeline."
                )
            if described["format"] == 1:
                described |= {key: described[key] | added for key, added in IMPLIED.items()}
            self.manifest = msgspec.convert(described, Manifest)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(MANIFEST, error) from None

    def data_unless(self, given: Path | None) -> Path | None:
        """The user's choice, else the run's own data. None, to search, if that has gone."""
        own = self.manifest.data.follow(self.path)
        return given or (own if own.exists() else None)

    @property
    def store(self) -> str:
        store = self.manifest.store
        return store if isinstance(store, str) else str(store.follow(self.path))

    def history(self) -> list[dict[str, Any]]:
        file = self.path / METRICS
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(name, error) from None

    def _damaged(self, name: str, error: Exception) -> PipelineError:
        return PipelineError(f"{self.path / name} is damaged ({error}). {RESTORE}")


RESTORE = "Restore it from a copy, or train again into another --run."


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_json(path / MANIFEST, msgspec.to_builtins(manifest))
