"""A run as one checksummed safetensors file, with only what answering needs."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from pipeline.encoders import migrations
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.priors import LikenessPrior, prior_class
from pipeline.questions.choices import EARLIER
from pipeline.runs import manifest as manifests
from pipeline.runs.folder import (
    BACKBONE,
    BEST,
    CARD,
    FAMILIARITY,
    PIECES,
    PRIOR,
    SENTENCES,
    TEXT,
    WORD_VECTORS,
    Run,
    SavedModel,
)
from pipeline.runs.manifest import Division, Manifest
from pipeline.system.compression import Compressed, compress, decompress
from pipeline.system.console import say
from pipeline.system.signals import uninterrupted
from pipeline.system.tensors import (
    QUICK,
    Tensors,
    load_tensors,
    prefixed,
    quick_hash,
    under,
    write_tensors,
)

KIND, FORMAT = "vqa-pipeline pack", 3
MEND = "Copy it again, or make it again with `pipeline pack`."
LOST_WORDS = (
    "was made by release 0.3.0, which left the model's words out, so it answers worse than its "
    "run. It must be packed again from the run: pipeline pack --run RUN --output FILE"
)


class Member(msgspec.Struct):
    manifest: dict[str, Any]
    weight: float
    vocabulary: dict[str, list[str]]
    files: dict[str, tuple[str, str]]  # by the name in a run: its tensors' prefix, and its note


class Contents(msgspec.Struct):
    """The file's note."""

    kind: str
    format: int
    temperature: float | None
    members: list[Member]
    files: dict[str, tuple[str, str]] = {}  # of the whole model, as a member's are
    refuses_new_choices: bool = False  # since the text tower that they need was left out
    sketch: str = ""  # of the training pictures as a set
    compressed: dict[str, Compressed] = {}  # by each tensor's name. Earlier formats' are plain
    closed: float = 1.0


class Packed:
    """One member, read as a run's folder is."""

    def __init__(self, path: Path, member: Member, tensors: Tensors, whole: Contents) -> None:
        self.path, self._member, self._tensors = path, member, tensors
        self.sketch, self.refuses_new_choices = whole.sketch, whole.refuses_new_choices
        if not isinstance(found := manifests.decode(member.manifest, path), Manifest):
            raise TypeError("a member is one model")
        self.manifest = found

    def has(self, name: str) -> bool:
        return name in self._member.files

    def tensors(self, name: str) -> tuple[dict[str, Any], str]:
        if not self.has(name):
            return {}, ""
        prefix, note = self._member.files[name]
        return under(prefix, self._tensors), note

    def vocabulary(self) -> dict[str, list[str]]:
        return self._member.vocabulary

    @property
    def has_lost_words(self) -> bool:
        """Format 1 blanked the words of a model that reads sentences, which has their vectors."""
        return not any(self._member.vocabulary["words"])


def read_pack(path: Path) -> SavedModel[Packed]:
    try:
        with uninterrupted(), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        heading = json.loads(metadata["note"])
        if heading["kind"] != KIND or not metadata["checksum"].startswith(QUICK):
            raise ValueError
        if heading["format"] > FORMAT:
            raise PipelineError(f"{path} was packed by a later release. Upgrade vqa-pipeline.")
        tensors, contents = load_tensors(path, MEND, True)[0], msgspec.convert(heading, Contents)
        if contents.compressed:
            tensors = decompress(tensors, contents.compressed)
        members = [Packed(path, member, tensors, contents) for member in contents.members]
    except SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise PipelineError(
            f"{path} is not a pack, or is damaged or cut short. {MEND} For a run, give its folder."
        ) from None
    if any(packed.has_lost_words for packed in members):
        say(f"WARNING: {path} {LOST_WORDS}")
    own = {name: (under(prefix, tensors), note) for name, (prefix, note) in contents.files.items()}
    weights = [member.weight for member in contents.members]
    return SavedModel(
        path, members, weights, contents.temperature, packed=own, closed=contents.closed
    )


def write_pack(
    run: SavedModel[Run], path: Path, new_choices: bool, sketch: str, card: dict[str, Any]
) -> None:
    """Without `new_choices`, a text tower is left out: it is as large as all the rest."""
    contents = Contents(KIND, FORMAT, run.temperature, [], sketch=sketch, closed=run.closed)
    tensors, prefixes = Tensors(), dict[str, str]()
    for member, weight in zip(run.members, run.weights, strict=True):
        has, needed, files = _anonymous(member), _needed(member), {}
        if not new_choices and has.priors and prior_class(has.identity) is LikenessPrior:
            has, contents.refuses_new_choices = _drop_text_tower(has, needed), True
        for name, (part, note) in needed.items():
            # Members often have one encoder, which is then kept once.
            prefix = prefixes.setdefault(quick_hash(part), f"{len(prefixes)}/")
            tensors |= prefixed(prefix, part)
            files[name] = (prefix, note)
        contents.members.append(Member(manifests.encode(has), weight, member.vocabulary(), files))
    own = {FAMILIARITY: run.own(FAMILIARITY), CARD: (Tensors(), json.dumps(card))}
    for name, (part, note) in own.items():
        tensors |= prefixed(f"{name}/", part)
        contents.files[name] = (f"{name}/", note)
    frames, contents.compressed = compress(tensors)
    write_tensors(path, frames, json.dumps(msgspec.to_builtins(contents)))


def _needed(run: Run) -> dict[str, tuple[Tensors, str]]:
    has = run.manifest
    wanted = {
        BEST: True,
        BACKBONE: has.model.image or has.tuning or has.priors,
        SENTENCES: has.sentence_units,
        PIECES: has.has_pieces,
        PRIOR: has.priors,
        TEXT: has.priors,
    }
    files = {name: run.tensors(name) for name, is_wanted in wanted.items() if is_wanted}
    weights, note = files[BEST]
    files[BEST] = weights, json.dumps({"temperature": json.loads(note or "{}").get("temperature")})
    if has.model.answer_vectors and (has.sentence_units or has.has_pieces):
        files[WORD_VECTORS] = {"answers": run.tensors(WORD_VECTORS)[0]["answers"]}, ""
    return files


def _drop_text_tower(has: Manifest, files: dict[str, tuple[Tensors, str]]) -> Manifest:
    spec, vision, text = has.identity, files[BACKBONE][0], files[TEXT][0]
    assert isinstance(spec, Extraction)
    if migrations.is_released(spec):  # that layout cannot be read without the tower
        today = migrations.checkpoint(spec, vision, text)
        spec = replace(spec, family="transformers", config=today.config)
        vision, text = today.vision, today.text
    # transformers keeps the last layer of CLIP's picture side outside the image tower.
    kept = {name: tensor for name, tensor in text.items() if name.startswith("visual_projection.")}
    files |= {BACKBONE: (vision, ""), TEXT: (kept, "")}
    return replace(has, identity=spec)


def _anonymous(run: Run) -> Manifest:
    """Without any path, or trace of the data."""
    has = run.manifest
    if not isinstance(has.identity, Extraction):
        raise PipelineError(
            f"{run.path} was trained on imported features, so it has no network to see a new "
            "picture with, and a pack of it could answer nothing. Hand over the run's folder."
        )
    trained = {*has.recipe.splits, *["val"] * bool(has.division.parts or has.division.folds)}
    splits = tuple(name for name in ("train", "val", "test") if name in trained)
    return replace(
        has,
        model=replace(has.model, sentence_encoder=""),
        recipe=replace(has.recipe, word_vectors="", splits=splits or ("train",)),
        tuning=has.tuning and replace(has.tuning, weights_source=""),
        identity=replace(has.identity, weights_source=None, weights_stamp=None),
        requested=[],
        vocabulary_hash=None,
        data_hash="",
        training_hash="",
        answer_keys=None if has.answer_keys == EARLIER else has.answer_keys,
        data=[],
        division=Division(),
        store="",
    )
