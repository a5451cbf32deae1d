"""The run folder: all that is needed to continue a training, or to answer with its model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from safetensors import SafetensorError, safe_open

from pipeline.errors import PipelineError, examples
from pipeline.runs.manifest import Blend, Manifest, decode, encode
from pipeline.system.files import write_json
from pipeline.system.hashes import json_hash
from pipeline.system.signals import uninterrupted

if TYPE_CHECKING:
    from pipeline.store.reader import FeatureStore

MANIFEST, VOCABULARY, METRICS = "run.json", "vocabulary.json", "metrics.jsonl"
BEST, LAST, WORD_VECTORS = "best.safetensors", "last.safetensors", "word_vectors.safetensors"
BACKBONE, TEXT, SENTENCES = "backbone.safetensors", "text.safetensors", "sentences.safetensors"
PIECES, PRIOR, TRAINED_ON = "pieces.safetensors", "prior.safetensors", "trained_on.safetensors"
CACHE, CANDIDATES, QUESTION_ONLY = "cache.zarr", "candidates", "question-only"
EXAMPLES = "examples.json"
# Of the whole model, and so beside the candidates of `fit`. Earlier releases wrote neither.
OWN = FAMILIARITY, CARD = "familiarity.safetensors", "card.safetensors"

REPEAT = "Repeat the command that trained the run to mend it."
REFIT = "Repeat the run's `pipeline fit` command."
RESTORE = "Restore it from a copy, or delete the run's folder and train again."
RISEN, SPARED_EPOCHS = 1.015, 3  # a loss this far above its lowest will not come back


class Position(msgspec.Struct):
    """Batches and dropout follow from the seed and this, so it is all the random state there is."""

    history: list[dict[str, Any]] = msgspec.field(default_factory=list)  # finished epochs
    step: int = 0  # within the next epoch
    loss: float = 0.0  # summed over those steps' questions
    seconds: float = 0.0

    @property
    def best_epoch(self) -> int:
        """The latest of the best; the last one, without validation."""
        ranked = ((epoch["val_accuracy"] or 0, epoch["epoch"]) for epoch in self.history)
        return max(ranked, default=(0, 0))[1]

    def finished(self, manifest: Manifest) -> bool:
        recipe = manifest.recipe
        return self.has_stalled(recipe.epochs, recipe.patience, manifest.division.parts > 0)

    def has_stalled(self, epochs: int, patience: int, is_member: bool = False) -> bool:
        """A small val's accuracy moves by luck, so its steadier loss must have stalled too.

        A member of `fit` is averaged with others, so it need not wait as long for a lucky epoch.
        """
        done = len(self.history)
        scores = [epoch["val_accuracy"] for epoch in self.history]
        if done >= epochs or not patience or not scores or scores[0] is None:
            return done >= epochs
        progress, lowest = scores.index(max(scores)) + 1, None
        for epoch in self.history:
            loss = epoch.get("val_loss")
            if loss is not None and (lowest is None or loss < 0.99 * lowest - 0.002):
                progress, lowest = max(progress, epoch["epoch"]), loss
        losses = [epoch.get("val_loss") or 0 for epoch in self.history]
        overfits = is_member and done > progress and losses[-1] > RISEN * min(losses)
        return done - progress + SPARED_EPOCHS * overfits >= patience


class Saved(Protocol):
    """What answering needs of one model's run, from a folder or from a pack."""

    path: Path
    manifest: Manifest

    def has(self, name: str) -> bool: ...

    def tensors(self, name: str) -> tuple[dict[str, Any], str]:
        """A checked file's tensors, not to be changed, and its note."""

    def vocabulary(self) -> dict[str, list[str]]: ...


class Run:
    """One model's folder. `open_run` also takes that of `fit`."""

    def __init__(self, path: Path) -> None:
        if not isinstance(found := read_manifest(path), Manifest):
            raise PipelineError(
                f"{path} is a run of `pipeline fit`. Use that, or choose another --run."
            )
        self.path, self.manifest = path, found

    @property
    def data(self) -> list[tuple[str, Path]]:
        """The run's own questions, for `find_data`. Empty, to search, if they have gone."""
        given = [(split, link.follow(self.path)) for split, link in self.manifest.data]
        return given if all(path.exists() for _, path in given) else []

    @property
    def store(self) -> str:
        store = self.manifest.store
        return store if isinstance(store, str) else str(store.follow(self.path))

    def open_store(self) -> FeatureStore:
        from pipeline.runs.stores import own_store

        return own_store(self)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def tensors(self, name: str) -> tuple[dict[str, Any], str]:
        from pipeline.system.tensors import checked_tensors, load_tensors

        file, manifest = self.path / name, self.manifest
        if name == BEST and not any(map(self.has, (BEST, METRICS))):
            raise PipelineError(
                f"{self.path} has not finished an epoch yet. Repeat its training command."
            )
        if name in (BACKBONE, TEXT):
            text = getattr(manifest.identity, "text", None)
            expected = manifest.backbone_hash if name == BACKBONE else text
            return checked_tensors(file, expected, str(file), REPEAT) if expected else {}, ""
        return load_tensors(file, REPEAT, mapped=name not in (BEST, LAST))

    def vocabulary(self) -> dict[str, list[str]]:
        file = self.path / VOCABULARY
        try:
            described = json.loads(file.read_bytes())
            if self.manifest.vocabulary_hash not in (None, json_hash(described)):
                raise ValueError("it fails its checksum")
            return {key: described[key] for key in ("words", "answers")}
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise PipelineError(f"{file} is missing or damaged ({error}). {REPEAT}") from None

    def history(self) -> list[dict[str, Any]]:
        """The finished epochs, from a checked file. metrics.jsonl is a copy for other programs."""
        with suppress(PipelineError, ValueError, KeyError, TypeError):
            return list(json.loads(self.tensors(BEST)[1])["history"])
        with suppress(PipelineError, ValueError):
            return msgspec.json.decode(self.tensors(LAST)[1], type=Position).history
        epochs: list[dict[str, Any]] = []
        with suppress(OSError, ValueError, RecursionError):
            epochs.extend(map(json.loads, (self.path / METRICS).read_bytes().splitlines()))
        return epochs

    def is_finished(self) -> bool:
        return Position(self.history()).finished(self.manifest)


@dataclass(frozen=True)
class SavedModel[Member: Saved]:
    """What --run names: one model's folder, the candidates that `fit` kept, or a pack of either."""

    path: Path
    members: Sequence[Member]
    weights: Sequence[float] = (1.0,)
    temperature: float | None = None  # of their sum; a single model has its own
    question_only: Path | None = None  # the baseline that `fit` trained
    packed: Mapping[str, tuple[dict[str, Any], str]] | None = None  # a pack's files of `OWN`
    closed: float = 1.0  # a factor on the temperature for closed questions

    def own(self, name: str) -> tuple[dict[str, Any], str]:
        """The tensors and the note of one of `OWN`. Both are empty if there is none."""
        from pipeline.system.tensors import load_tensors

        if self.packed is not None:
            return self.packed.get(name, ({}, ""))
        if not (self.path / name).is_file():
            return {}, ""
        tensors, note = load_tensors(self.path / name, REPEAT)
        if name == CARD and json.loads(note)["weights"] != self.stamps():
            return {}, ""  # it has trained on since
        return tensors, note

    def stamps(self) -> list[str]:
        return [weights_stamp(member.path) for member in self.members]

    @property
    def first(self) -> Member:
        """Every member has the same data, splits and answers, so this one can speak for them."""
        return self.members[0]


def open_run(path: Path) -> SavedModel[Run]:
    if isinstance(found := read_manifest(path), Manifest):
        return SavedModel(path, [Run(path)])
    members, weights = (
        [_member(path, found, name) for name in found.members],
        found.members.values(),
    )
    alone = path / found.question_only
    return SavedModel(path, members, [*weights], found.temperature, alone, closed=found.closed)


def is_finished(run: SavedModel[Run]) -> bool:
    return all(member.is_finished() for member in run.members)


def read_manifest(path: Path) -> Manifest | Blend:
    if not is_run(path):
        raise PipelineError(_no_run(path))
    try:
        return decode(json.loads((path / MANIFEST).read_bytes()), path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PipelineError(f"{path / MANIFEST} is damaged ({error}). {RESTORE}") from None


def _member(path: Path, blend: Blend, name: str) -> Run:
    """Its share and the temperature hold only for the weights that they were fitted to."""
    if not is_run(path / name):
        raise PipelineError(f"{path} has lost {path / name}. {REFIT}")
    if (stamp := weights_stamp(path / name)) and stamp != blend.stamps.get(name, stamp):
        raise PipelineError(f"{path} is unfinished: {path / name} has trained on since. {REFIT}")
    return Run(path / name)


def weights_stamp(path: Path) -> str:
    """The checksum that a run's best weights carry. Empty if they cannot be read."""
    with suppress(OSError, SafetensorError), uninterrupted(), safe_open(path / BEST, "np") as file:
        return (file.metadata() or {}).get("checksum", "")
    return ""


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def is_part(path: Path) -> bool:
    """Whether a run is a candidate or a baseline, and so nobody's whole model."""
    path = path.absolute()
    return path.parent.name == CANDIDATES or (path.name == QUESTION_ONLY and is_run(path.parent))


def _no_run(path: Path) -> str:
    if (path / CANDIDATES).is_dir():
        return f"{path} is unfinished. Repeat its `pipeline fit` command to continue it."
    if any((path / name).exists() for name in (BEST, LAST)):
        return f"{path / MANIFEST} is missing. {RESTORE}"
    if inside := sorted(file.parent for file in path.glob(f"*/{MANIFEST}")):
        return f"{path} is not a run, but holds some: {examples(inside)}. Name one with --run."
    if path.is_file():
        return f"{path} is a file. This takes a run's folder, which a pack cannot stand in for."
    if path.absolute().parent.name == CANDIDATES:
        return f"There is no candidate at {path}. {REFIT}"
    return (
        f"There is no run at {path}. Make one with `pipeline fit` or `pipeline train`, or name "
        "yours with --run."
    )


def write_manifest(path: Path, manifest: Manifest | Blend) -> None:
    write_json(path / MANIFEST, encode(manifest))
