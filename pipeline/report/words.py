"""What a report says in sentences: what to try next, and the methods."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.encoders.spec import Extraction
from pipeline.errors import examples
from pipeline.inference.disputes import file_names
from pipeline.inference.evaluation import Answered
from pipeline.runs.folder import CARD
from pipeline.runs.record import read_record, versions
from pipeline.scoring.accuracy import scored_by
from pipeline.scoring.breakdown import FEW_UNITS
from pipeline.scoring.intervals import RESAMPLES, seeds_in_words
from pipeline.system.console import counted


def advice(gain: Mapping[str, float] | None, is_fit: bool, has_blip: bool) -> list[str]:
    """Empty unless the picture adds nothing that can be shown."""
    if gain is None or gain["low"] > 0:
        return []
    steps = [
        "Check in the report's gallery that each question has its own picture, and that the "
        "pictures are not black, washed out or too small to answer from.",
        "Look for wrong or misspelt labels: `pipeline data` shows answers that look alike.",
        "For scans, slides or aerial pictures, try an encoder of that field: `pipeline fit "
        "--weights NAME` with another --run (docs/encoders.md names some).",
    ]
    if not is_fit:
        steps += ["Try `pipeline fit` with another --run. Its encoder is stronger on small sets."]
    elif not has_blip:
        steps += ["For photos, repeat `pipeline fit` with --best."]
    return [*steps, "Label more pictures. They help more than further questions on the same ones."]


def data_files(done: Answered) -> str:
    names = file_names(done.data)
    return examples([names[file] for file in done.split.table["file"].unique().to_pylist()], 3)


def methods(result: Mapping[str, Any], done: Answered) -> dict[str, Any]:
    """A paragraph to start a paper's methods from, and the commands that made the run."""
    members, record = [run.manifest for run in done.run.members], read_record(done.run.path)
    first, encoders = (
        members[0],
        dict.fromkeys(_encoder(has.identity) for has in members if has.model.image),
    )
    kind = f"“{first.model.model}” model"
    model = f"an ensemble of {len(members)} {kind}s" if len(members) > 1 else f"a {kind}"
    words = f"frozen {first.model.sentence_encoder}" if first.sentence_units else "word vectors"
    seen = f"on features from {' and '.join(encoders)}" if encoders else "without the pictures"
    tuned = ", with self-attention added and trained" * bool(first.tuning)
    card, source = json.loads(done.run.own(CARD)[1] or "{}"), "training"
    if card:
        source = f"{counted(card['questions'], 'question')} on {counted(card['images'], 'picture')}"
    low, high = result["interval"]
    unit = "groups" if any(done.split.table["group"].unique().to_pylist()) else "pictures"
    sentences = [
        f"We trained {model} {seen}{tuned}, reading the questions with {words}, to choose among "
        f"{counted(len(done.model.vocabulary.answers), 'answer')} seen in {source}.",
        f"On the {counted(result['questions'], 'question')} of the split “{done.split.name}” "
        f"({counted(len(done.located.images.keys), 'picture')}), it scored "
        f"{result['overall']:.2f}% (95% interval {low:.2f} to {high:.2f}) by {scored_by(result)}.",
    ]
    if result.get("seeds"):
        sentences += [f"Over repeated trainings it scored {seeds_in_words(result['seeds'])}."]
    if folds := result["cross_validation"]:
        sentences += [
            f"In {len(folds['folds'])}-fold cross-validation by {unit}, with all of training "
            f"repeated in each fold, it scored {folds['overall']:.2f}% "
            "(95% interval {:.2f} to {:.2f}).".format(*folds["interval"])
        ]
    if result["gain"]:
        sentences += [
            f"A model trained on the questions alone scored {result['question_only']:.2f}%."
        ]
    used = ", ".join(" ".join(pair) for pair in (record.versions or versions()).items())
    sentences += [
        f"An accuracy's interval is Wilson's, widened for questions that share their {unit}. "
        f"Those of differences and of folds come from {RESAMPLES:,} bootstrap resamples of whole "
        f"{unit}, paired for differences."
    ]
    if any("by" in run for run in result["runs"]):
        sentences += [
            f"In cells of fewer than {FEW_UNITS} {unit}, one won and one lost question were added "
            "before resampling."
        ]
    sentences += [f"It was {'trained' if record.versions else 'scored'} with {used}."]
    return {"methods": " ".join(sentences), "commands": record.commands}


def _encoder(identity: Any) -> str:
    if not isinstance(identity, Extraction):
        return "a network run elsewhere"
    source = "@".join(filter(None, [identity.weights_source, identity.weights_revision]))
    facts = filter(None, [source, f"{identity.size} px", identity.precision])
    return f"frozen {identity.title} ({', '.join(facts)})"
