"""`fit`, for the command and for Python."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.encoders.pretrained.families import BLIP, SIGLIP
from pipeline.errors import PipelineError
from pipeline.fitting import stores
from pipeline.fitting.candidates import KINDS, Fitting
from pipeline.pictures.listing import find_images
from pipeline.questions.dataset import UNSPLIT
from pipeline.report.api import write_report
from pipeline.runs.evaluation import Evaluation, evaluate_on, stores_for
from pipeline.runs.folder import CANDIDATES, Run, is_run
from pipeline.runs.predictor import TrainedRun
from pipeline.runs.splits import FOLD, Located
from pipeline.scoring.accuracy import summarize
from pipeline.scoring.intervals import paired_difference
from pipeline.settings import Asked, AttentionSettings, gather
from pipeline.system.console import say, silenced
from pipeline.system.devices import borrowed, claim_device
from pipeline.system.files import locked
from pipeline.system.places import DEFAULT_RUN
from pipeline.training.baseline import QUESTION_ONLY
from pipeline.training.defaults import Facts, resolve
from pipeline.training.distributed import Ranks
from pipeline.training.folds import Scores, fold_path, pooled, pooled_units
from pipeline.training.train import DataOptions

PathLike = str | os.PathLike[str]


def fit(
    images: PathLike,
    *,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    run: PathLike = DEFAULT_RUN,
    best: bool = False,
    seed: int | None = None,
    folds: int | None = None,
    skip_missing: bool = False,
    weights: PathLike | None = None,
    blip_weights: PathLike | None = None,
    precision: str | None = None,
    settings: Mapping[str, Any] | Iterable[str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Extract, train a few models, keep the best or their average, and write the report.

    Returns what `--json` prints.
    """
    began, path, folder = time.monotonic(), Path(run), Path(images).expanduser()
    asked = gather(None, None, settings, seed=seed)
    earlier, listing = _check(path, asked), find_images(folder)
    found = DataOptions(data, columns).find(earlier, [listing.folder])
    learnt = [found.read(name) for name in ("train", "val", UNSPLIT) if found.has(name)]
    if not (found.has("train") or found.has(UNSPLIT)):
        found.read(asked.recipe.splits[0])  # says what there is instead
    if learnt and not learnt[0].answered:
        raise PipelineError(f"{found.anchor} has no answers. Name them with --columns answer=NAME.")
    names = stores.asked_about(found, listing, skip_missing)
    sources = {SIGLIP: weights} | ({BLIP: blip_weights} if best or blip_weights else {})
    wanted = [
        stores.store_for(family, None if source is None else os.fspath(source), folder, path)
        for family, source in sources.items()
    ]
    with borrowed(), locked(path):
        ranks, questions = Ranks(claim_device(device)), sum(map(len, learnt))
        work = questions * (1 + (folds or 0))
        stores.announce(
            wanted, len(names), questions, work, asked.model.sentence_encoder, ranks.device
        )
        opened = {w.family: stores.fill(w, folder, names, precision, ranks.device) for w in wanted}
        fitting = Fitting(path, asked, found, opened, skip_missing, ranks)
        result = _fit(fitting)
        if folds is not None:
            result |= _cross_validate(fitting, folds) | {"val": result["overall"]}
    return result | {"splits": found.splits, "seconds": time.monotonic() - began}


def _check(path: Path, asked: Asked) -> Run | None:
    """Refuse what can be refused before the long work. Return a run that knows the data."""
    fixed = {"model", "image", *KINDS["summary"], *AttentionSettings.__struct_fields__}
    if own := sorted(asked.given.keys() & fixed):
        raise PipelineError(f"`fit` chooses {own[0]} itself. To set it, use `pipeline train`.")
    resolve(asked | Asked({"model": "light"}), Facts(1, knows_text=True))
    if is_run(path) and not (path / CANDIDATES).is_dir():
        raise PipelineError(f"{path} is a run of `pipeline train`. Choose another --run.")
    if not is_run(first := path / CANDIDATES / QUESTION_ONLY):
        return None
    return Run(first)


def _fit(fitting: Fitting) -> dict[str, Any]:
    candidates = fitting.run()
    done, alone = _evaluations(fitting, fitting.splits.read(fitting.held.split.name))
    gain = paired_difference(done.scores, alone.scores, done.units)
    summary = summarize(done.split, done.answers, done.rule)
    return {
        "run": str(fitting.path),
        "split": done.split.name,
        **{key: summary[key] for key in ("overall", "questions", "rule")},
        "question_only": alone.overall,
        "gain": gain._asdict(),
        "left_out": done.located.skipped,
        "warnings": done.warnings,
        "candidates": candidates,
        "report": write_report([done], alone, None, None)["report"],
    }


def _evaluations(fitting: Fitting, located: Located) -> tuple[Evaluation, Evaluation]:
    """Of the run, and of the question alone."""

    def evaluated(run: Run) -> Evaluation:
        model = TrainedRun.of(run, fitting.ranks.device)
        return evaluate_on(
            run, model, fitting.data, located, stores_for(run, [*fitting.stores.values()])
        )

    with silenced(keep_progress=True):
        return evaluated(Run(fitting.path)), evaluated(
            Run(fitting.path / CANDIDATES / QUESTION_ONLY)
        )


def _cross_validate(whole: Fitting, count: int) -> dict[str, Any]:
    """The whole of `fit` again for each fold, which takes no part in any of its choices."""
    pairs = []
    for fold in range(1, count + 1):
        say(f"\nFold {fold} of {count}")
        fitting = whole.on_fold(fold_path(whole.path, fold), (fold, count))
        fitting.run()
        pairs.append([Scores.of(done) for done in _evaluations(fitting, fitting.splits.read(FOLD))])
    ours, alone = (pooled(part) for part in zip(*pairs, strict=True))
    seeing, unseeing = (np.concatenate([pair[n].scores for pair in pairs]) for n in (0, 1))
    gain = paired_difference(seeing, unseeing, pooled_units([pair[0] for pair in pairs]))
    return ours | {"split": "folds", "question_only": alone["overall"], "gain": gain._asdict()}
