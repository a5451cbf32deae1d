"""What a model says of itself. It is written when training ends, and a pack carries it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.examples import Questions
from pipeline.data.splits import Located
from pipeline.encoders.checkpoint import CONFIG, WEIGHTS
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference.evaluation import Answered
from pipeline.inference.familiarity import COMMON, pictures_asked
from pipeline.inference.predictor import TrainedRun
from pipeline.questions.tokens import tokenize
from pipeline.runs.folder import BEST, CARD, EXAMPLES, Saved
from pipeline.scoring.accuracy import summarize
from pipeline.scoring.intervals import accuracy_interval
from pipeline.settings import MINILM
from pipeline.system.console import silenced
from pipeline.system.files import write_json
from pipeline.system.hub import Repository, cached_revision
from pipeline.system.tensors import save_tensors

MOST_EXAMPLES, MODEL_CARD = 6, "README.md"
FEWEST_KEPT = 20


def write_card(
    model: TrainedRun, training: Located, done: Answered | None, question_only: float | None = None
) -> None:
    """`done` has its answers to questions that were held out."""
    run, asked = model.saved, Questions(training.table, training.images, None)  # type: ignore[arg-type]
    counts = pictures_asked(asked)
    order = np.argsort(-counts, kind="stable")[: 10 * MOST_EXAMPLES]
    card: dict[str, Any] = {
        "version": version("vqa-pipeline"),
        "trained": trained_date(run.first),
        "questions": len(asked),
        "images": len(asked.keys),
        "encoders": encoders(run.members, ask_hub=True),
        "question_only": question_only,
        "examples": _examples([asked.texts[at] for at in order if counts[at] >= COMMON]),
        "weights": run.stamps(),
    }
    if done is not None:
        summary = summarize(done.split, done.answers, done.rule, scores=done.scores)
        card |= {key: summary.get(key) for key in ("overall", "rule", "answer_map")}
        card |= {"split": done.split.name, "scored": len(done.split)}
        card["interval"] = accuracy_interval(done.scores, done.units)
        card["threshold"] = suggested_threshold(done.confidence, done.scores)
    # A question of few pictures may say something of them, so such examples stay in the folder.
    write_json(run.path / EXAMPLES, card["examples"] or _examples([asked.texts[n] for n in order]))
    save_tensors(run.path / CARD, {}, json.dumps(card))


def trained_date(run: Saved) -> str:
    """When a folder's best weights were written."""
    return date.fromtimestamp((run.path / BEST).stat().st_mtime).isoformat()


def suggested_threshold(confidence: NDArray, scores: NDArray) -> dict[str, float] | None:
    """The lowest that halves the rate of errors, with the percentage that it answers and theirs."""
    for least in np.arange(1, 20) / 20:
        kept = scores[confidence >= least]
        if len(kept) >= FEWEST_KEPT and 1 - kept.mean() < (1 - scores.mean()) / 2:
            return {
                "min_confidence": float(least),
                "coverage": round(100 * len(kept) / len(scores), 2),
                "accuracy": round(100 * float(kept.mean()), 2),
            }
    return None


def encoders(members: Sequence[Saved], ask_hub: bool = False) -> list[dict[str, Any]]:
    """Each pretrained network: what it `reads`, its `name`, `revision` and `licence`."""
    found: dict[tuple[str, str], tuple[str, str | None]] = {}
    for has in (member.manifest for member in members):
        if isinstance(spec := has.identity, Extraction) and has.model.image:
            found["picture", spec.weights_source or spec.title] = spec.title, spec.weights_revision
        if has.sentence_units:
            found["question", has.model.sentence_encoder] = "a sentence encoder", None
        elif has.has_pieces:
            found["question", MINILM] = "word vectors", None
        elif has.recipe.word_vectors.lower() not in ("", "none"):
            found["question", has.recipe.word_vectors] = "word vectors", None
    return [
        {"reads": reads, **_provenance(source, *rest, ask_hub)}
        for (reads, source), rest in found.items()
    ]


def _provenance(source: str, kind: str, revision: str | None, ask_hub: bool) -> dict[str, Any]:
    """Only the Hub's names are kept: a folder's may be private. The licence is the card's own."""
    name, folder = source.partition("@")[0], Path(source).expanduser()
    revision = revision or cached_revision(source, WEIGHTS) or cached_revision(source, CONFIG)
    card = (folder.parent if folder.name == WEIGHTS else folder) / MODEL_CARD if source else None
    if revision:
        hub = Repository(f"{name}@{revision}", "")
        card = hub.cached(MODEL_CARD)
        with suppress(PipelineError, OSError), silenced():
            if ask_hub and card is None and hub.bytes_to_fetch(MODEL_CARD) is not None:
                card = hub.file(MODEL_CARD)
    return {"name": name if revision else kind, "revision": revision, "licence": _licence(card)}


def _licence(card: Path | None) -> str | None:
    from huggingface_hub import metadata_load

    with suppress(Exception):  # no card, or one that its YAML parser rejects
        stated = (card and metadata_load(card)) or {}
        if licence := stated.get("license_name") or stated.get("license"):
            return ", ".join(map(str, licence if isinstance(licence, list) else [licence]))
    return None


def _examples(texts: Sequence[str]) -> list[str]:
    spellings: dict[tuple[str, ...], str] = {}
    for text in texts:
        spellings.setdefault(tuple(tokenize(text)), text)
    return [*spellings.values()][:MOST_EXAMPLES]
