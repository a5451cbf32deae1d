"""`fit`, for the command and for Python."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.options import DataOptions
from pipeline.data.pictures import Folders
from pipeline.data.splits import FOLD, Located
from pipeline.encoders.defaults import BLIP, SIGLIP
from pipeline.errors import PipelineError
from pipeline.extraction.request import checked
from pipeline.fitting.candidates import Fitting
from pipeline.fitting.checks import check_request, count_questions, earlier_candidates, has_blip
from pipeline.fitting.estimate import announce
from pipeline.fitting.stores import Encoding
from pipeline.inference.api import addresses
from pipeline.inference.evaluation import Evaluation, evaluate_on, stores_for
from pipeline.inference.predictor import TrainedRun
from pipeline.questions.formats.memory import saved_rows
from pipeline.report.api import write_report
from pipeline.report.words import advice
from pipeline.runs.folder import open_run
from pipeline.runs.record import command_line, keep_record
from pipeline.scoring.accuracy import summarize
from pipeline.scoring.intervals import paired_difference
from pipeline.settings import Asked, gather
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say, silenced
from pipeline.system.devices import borrowed, claim_device
from pipeline.system.files import locked
from pipeline.system.places import DEFAULT_RUN
from pipeline.training.description import describe_fitted
from pipeline.training.distributed import Ranks
from pipeline.training.folds import Scores, fold_path, pooled, pooled_units

PathLike = str | os.PathLike[str]


def fit(
    images: PathLike | Sequence[PathLike] | None = None,
    *,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: PathLike | Mapping[str, str] | None = None,
    run: PathLike = DEFAULT_RUN,
    best: bool = False,
    seed: int | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    skip_missing: bool = False,
    weights: PathLike | None = None,
    blip_weights: PathLike | None = None,
    precision: str | None = None,
    range: str | tuple[float, float] | None = None,
    settings: Mapping[str, Any] | Iterable[str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Extract, train a few models, keep the best or their average, and write the report.

    Returns what `--json` prints.
    """
    command = command_line("fit", locals())
    if seeds is not None and seeds < 1:
        raise PipelineError(f"`seeds` is how many times to train, so it cannot be {seeds}.")
    began, path, asked = time.monotonic(), Path(run), gather(None, None, settings, seed=seed)
    span = checked({"range": range, "precision": precision}).get("range")
    check_request(path, asked)
    earlier, sources = earlier_candidates(path, asked), {SIGLIP: weights}
    if best or blip_weights or has_blip(path, earlier):
        sources[BLIP] = blip_weights
        if not (best or blip_weights):
            say(f"{path} was fitted with --best, and keeps it. Without BLIP, choose another --run.")
    remembered = next(iter(earlier.values()), None)
    skip_missing |= bool(remembered and remembered.manifest.division.skip_missing)
    with saved_rows(data, columns, path, not images) as rows, borrowed():
        if not (folders := addresses(images or rows.pictures)):
            raise PipelineError("Give images= the pictures' folder: data= holds no pictures.")
        pictures = Folders(folders)
        options = DataOptions(rows.data, columns, skip_missing, answer_keys, splits, answer_map)
        found = options.find(remembered, pictures.folders())
        wanted = [
            Encoding(
                family,
                os.fspath(source) if source else None,
                precision,
                span,
                path,
                earlier.get(family),
                pictures,
            )
            for family, source in sources.items()
        ]
        pictures.keep_asked(found, found.splits)
        pictures.identify(wanted[0].known(), wanted[0].pixel_rules)
        count = partial(count_questions, path, asked, found, pictures, skip_missing, folds)
        questions, ranks = count(), Ranks(claim_device(device))
        with locked(path):
            announce(wanted, pictures, questions, asked, seeds or 1, folds or 0, ranks.device)
            opened, readable = dict[str, FeatureStore](), len(pictures.images)
            for encoding in wanted:
                opened[encoding.family] = encoding.fill(ranks.device)
                if len(pictures.images) < readable:  # some damage shows only in decoding
                    count()
            fitting = Fitting(path, asked, found, opened, skip_missing, ranks)
            result, done, alone = _fit(fitting)
            keep_record(path, command)  # what it had of seeds and folds may be out of date
            others = _other_seeds(fitting, seeds or 1)
            crossed = None if folds is None else _cross_validate(fitting, folds)
            keep_record(path, command, seeds=others, folds=crossed)
            page = write_report([done], alone)
            result |= {
                key: page[key] for key in ("report", "seeds", "advice", "warnings") if key in page
            }
            if crossed is not None:
                result.pop("unmerged", None)
                result |= crossed | {"val": result["overall"]}
                result["advice"] = advice(result["gain"], True, BLIP in opened)
    return result | {"splits": found.splits, "seconds": time.monotonic() - began}


def _fit(fitting: Fitting) -> tuple[dict[str, Any], Evaluation, Evaluation]:
    candidates = fitting.run()
    done, alone = _evaluations(fitting, fitting.splits.read(fitting.held.split.name))
    describe_fitted(done, alone.overall, fitting.learnt)
    gain = paired_difference(done.scores, alone.scores, done.units)
    summary = summarize(done.split, done.answers, done.rule)
    return (
        {
            "run": str(fitting.path),
            "split": done.split.name,
            **{key: value for key, value in summary.items() if not key.startswith("per")},
            "question_only": alone.overall,
            "gain": gain._asdict(),
            "left_out": done.located.skipped,
            **done.split.omissions,
            "warnings": done.warnings,
            "candidates": candidates,
        },
        done,
        alone,
    )


def _other_seeds(first: Fitting, count: int) -> list[str]:
    """The whole of `fit` again with each of the next seeds. Returns their folders' names."""
    names = []
    for number in range(1, count):
        say(f"\nSeed {number + 1} of {count}")
        names.append(f"seed-{(seed := first.asked.recipe.seed + number)}")
        fitting = first.on_fold(first.path / names[-1], first.fold)
        replace(fitting, asked=first.asked | Asked({"seed": seed})).run()
    return names


def _evaluations(fitting: Fitting, located: Located) -> tuple[Evaluation, Evaluation]:
    """Of the run, and of the question alone."""

    def evaluated(path: Path) -> Evaluation:
        model = TrainedRun(run := open_run(path), fitting.ranks.device)
        stores = stores_for(run, [*fitting.stores.values()])
        return evaluate_on(run, model, fitting.data, located, stores)

    with silenced(keep_progress=True):
        done = evaluated(fitting.path)
        assert done.run.question_only is not None
        return done, evaluated(done.run.question_only)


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
