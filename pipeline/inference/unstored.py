"""Scoring a run or a pack on pictures themselves, with no store."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.data.pictures import Folders
from pipeline.data.selection import chosen_split, find_questions
from pipeline.data.splits import Located
from pipeline.errors import MissingPicturesError, PipelineError, examples
from pipeline.inference.evaluation import Answered, cautions
from pipeline.inference.predictor import TrainedRun, load_run
from pipeline.pictures.decoding import Job
from pipeline.runs.folder import Run, SavedModel, open_run
from pipeline.runs.pack import LOST_WORDS, Packed
from pipeline.store.origins import Entry
from pipeline.system.console import Progress, say, silenced


def evaluate_pictures(
    path: Path,
    images: Sequence[str],
    split: str | None,
    data: Any,
    device: torch.device,
    columns: str | Mapping[str, str] | None,
    skip_missing: bool,
    trust_code: bool,
    answer_keys: str | None = None,
) -> Answered:
    run = None if path.is_file() else open_run(path)
    model, pictures = load_run(path, str(device), trust_code), Folders(images)
    rules = model.specs[0].pixel_rules
    try:
        if run is None:
            found = find_questions(model.saved.first, pictures, data, columns, answer_keys)
            chosen, is_own = found.choose(split), False
            pictures.keep_asked(found, [chosen.name])
            pictures.identify({}, rules)
            located = Located.find(chosen, pictures, skip_missing)
            say("A pack has no record of its training questions. Make sure that these are others.")
        else:
            pictures.identify(_known(run), rules)
            found, located, is_own = chosen_split(
                run, pictures, split, data, columns, skip_missing, answer_keys
            )
            skip_missing = skip_missing or run.first.manifest.division.skip_missing
    except MissingPicturesError as error:
        error.mend = "Give --images once for each of their folders"
        raise
    located, answers, confidence = _answer(model, located, pictures, skip_missing)
    overlap, warnings = cautions(run, model, located, pictures)
    if any(isinstance(saved, Packed) and saved.has_lost_words for saved in model.members):
        warnings.append(f"{path} {LOST_WORDS}")
    return Answered(model, found, is_own, located, answers, np.array(confidence), overlap, warnings)


def _known(run: SavedModel[Run]) -> Mapping[str, Entry]:
    with suppress(PipelineError), silenced():
        return run.first.open_store().index
    return {}


def _answer(
    model: TrainedRun, located: Located, pictures: Folders, skip_missing: bool
) -> tuple[Located, list[str], list[float]]:
    """Some damage shows only when a picture is decoded. Its questions are then left out too."""
    images, table = located.images, located.table
    jobs = [Job(name, pictures.files[name]) for name in images.names]
    asked = images.of_question.tolist(), table["question"].to_pylist(), table["choices"].to_pylist()
    best, errors = {}, dict[str, None]()
    with (
        Progress("Answering", len(table), "questions") as progress,
        closing(model.answer_rows(jobs, *asked, top=1)) as answered,
    ):
        for row, found in answered:
            if not found.error:
                best[row] = found.answers[0] if found.answers else None
            elif skip_missing:
                errors[found.error] = None
            else:
                raise PipelineError(f"{found.error} Mend that, or add --skip-missing.")
            progress.advance(1)
    if not best:
        raise PipelineError(f"No question could be answered. {examples(errors, 3)}")
    rows, lost = sorted(best), len(table) - len(best)
    if lost:
        say(f"Left out {lost:,} more questions. {examples(errors, 3)}")
        located = replace(located.take(np.array(rows)), skipped=located.skipped + lost)
    each = [best[row] for row in rows]
    return located, [a.answer if a else "" for a in each], [a.probability if a else 0 for a in each]
