"""run.json, in every format that has been released."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from pipeline.encoders.spec import Identity
from pipeline.errors import PipelineError
from pipeline.questions.answer_map import AnswerMap
from pipeline.runs.migrations import to_format_5
from pipeline.settings import AttentionSettings, ModelSettings, Recipe
from pipeline.system.files import from_printable, printable, relative_path
from pipeline.system.hashes import json_hash

FORMAT = 5


class Link(msgspec.Struct, frozen=True):
    """A path that still holds when the run moves alone, or together with its project."""

    absolute: str
    relative: str

    @classmethod
    def to(cls, target: Path, run: Path) -> Link:
        absolute = os.path.abspath(target)  # noqa: PTH100 (links in the path are kept)
        return cls(printable(absolute), printable(relative_path(absolute, run.absolute())))

    def follow(self, run: Path) -> Path:
        near = Path(os.path.normpath(run / from_printable(self.relative)))
        return near if near.exists() else Path(from_printable(self.absolute))

    def has_moved(self, run: Path) -> bool:
        return self.follow(run).resolve() != Path(from_printable(self.absolute)).resolve()


class Tuning(AttentionSettings, frozen=True):
    """Self-attention in the blocks between the cache's cut and the end of `stage`."""

    stage: int = 3
    weights_source: str = ""


class Division(msgspec.Struct, frozen=True):
    """How the run's splits are made from those of its data."""

    by: Literal["content", "name"] = "content"  # formats 1 and 2 went by name, in the file's order
    fold: int = 0  # the one that is left out, from 1
    folds: int = 0
    skip_missing: bool = False
    part: int = 0  # a member of `fit` trains on train and val but for this part, from 1
    parts: int = 0


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Whatever was derived is frozen here, so a resumed run is the same run."""

    format: int = FORMAT
    model: ModelSettings
    recipe: Recipe
    tuning: Tuning | None
    requested: list[str]  # the settings that the user gave
    rule_forced: bool = False  # whether `rule` holds for a user's own table too
    identity: Identity  # of the store
    backbone_hash: str | None
    vocabulary_hash: str | None = None
    word_units: int
    has_pieces: bool = False  # whether words outside the vocabulary get vectors
    sentence_units: int = 0
    summary_units: int = 0
    priors: tuple[float, ...] = ()
    ground_units: int = 0
    reads_named: bool = False
    data_hash: str
    training_hash: str = ""  # of the training part alone, to tell which file has changed
    data: list[tuple[str, Link]]  # as --data gave it: a split or "", and a path
    columns: dict[str, str] = {}
    answer_keys: str | None = None  # what the answers beside choices are, if there were choices
    split_values: dict[str, str] = {}  # by --splits: each value's split
    answer_map: AnswerMap | None = None
    division: Division = Division()
    store: Link | str  # a string is an object storage address


class Blend(msgspec.Struct, frozen=True, kw_only=True):
    """A run of `fit`: the weighted sum of the logits of ordinary runs in its folder."""

    format: int = FORMAT
    members: dict[str, float]
    temperature: float
    closed: float = 1.0  # a factor on it for closed questions
    question_only: str
    stamps: dict[str, str] = {}  # each member's weights as they were blended; format 3 has none


def encode(manifest: Manifest | Blend) -> dict[str, Any]:
    described = msgspec.to_builtins(manifest)
    return described | {"checksum": json_hash(described)}


def decode(described: dict[str, Any], path: Path) -> Manifest | Blend:
    """Raises ValueError, KeyError or TypeError if it is damaged."""
    if described["format"] > FORMAT:
        raise PipelineError(
            f"{path} has run format {described['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade vqa-pipeline."
        )
    is_checked = described["format"] >= 3 or "checksum" in described
    if is_checked and described.pop("checksum") != json_hash(described):
        raise ValueError("it fails its checksum")
    if "members" in (described := to_format_5(described)):
        return msgspec.convert(described, Blend)
    return msgspec.convert(described, Manifest)
