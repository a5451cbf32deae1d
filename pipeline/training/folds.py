"""Cross-validation: a run for each fold, which chooses its epoch on a tenth of the other folds."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.options import DataOptions
from pipeline.data.splits import FOLD
from pipeline.errors import PipelineError
from pipeline.inference.disputes import Dispute, as_content, disputes_in, firmest
from pipeline.inference.evaluation import Evaluation, evaluate_on
from pipeline.inference.predictor import TrainedRun
from pipeline.runs.folder import is_run, open_run
from pipeline.scoring.accuracy import scored_by, summarize
from pipeline.scoring.intervals import paired_difference
from pipeline.scoring.writers import write
from pipeline.settings import Asked
from pipeline.system.console import say
from pipeline.system.outputs import check_output, writing
from pipeline.training.distributed import Ranks
from pipeline.training.train import check_job, job_on, train_job, training_job

DISPUTED = "disputed labels"


class Scores(NamedTuple):
    """What is kept of a fold, without its model."""

    run: str
    summary: dict[str, Any]
    scores: NDArray
    units: NDArray
    left_out: int
    disputed: list[Dispute]

    @classmethod
    def of(cls, done: Evaluation) -> Scores:
        summary = summarize(done.split, done.answers, done.rule)
        return cls(
            str(done.run.path),
            summary,
            done.scores,
            done.units,
            done.located.skipped,
            disputes_in(done),
        )


def fold_path(path: Path, fold: int) -> Path:
    return path / f"fold-{fold}"


def train_folds(
    path: Path, asked: Asked, options: DataOptions, features: str | None, count: int, ranks: Ranks
) -> dict[str, Any]:
    if is_run(path):
        raise PipelineError(f"{path} is a run without folds. Choose another --run for them.")
    first = training_job(fold_path(path, 1), asked, options, features, (1, count))
    check_job(first, ranks.device)
    data, store = first.splits.data, first.splits.store

    def scored(fold: int) -> Scores:
        say(f"\nFold {fold} of {count}")
        job = job_on(fold_path(path, fold), asked, data, store, options.skip_missing, (fold, count))
        train_job(job, ranks)
        ranks.on_leader(lambda: None)  # until it has written the weights
        model = TrainedRun(run := open_run(job.path), ranks.device, trust_code=True)
        return Scores.of(evaluate_on(run, model, data, job.splits.read(FOLD), [store]))

    folds = [scored(fold) for fold in range(1, count + 1)]
    if ranks.leads:
        with suppress(PipelineError):  # the user has been marking the earlier list
            check_output(file := path / "disputed.csv", DISPUTED)
            with writing(file, DISPUTED) as scratch:
                write(scratch, file, as_content(firmest(fold.disputed for fold in folds)))
            say(f"The labels that the folds most firmly dispute are in {file}.")
    return {"run": str(path)} | pooled(folds)


def pooled_units(folds: Sequence[Scores]) -> NDArray:
    return np.concatenate([fold.units * len(folds) + n for n, fold in enumerate(folds)])


def pooled(folds: Sequence[Scores]) -> dict[str, Any]:
    """Each fold's score, and that of all their questions with its 95% interval."""
    each = np.concatenate([fold.scores for fold in folds])
    mean, low, high = paired_difference(each, 0 * each, pooled_units(folds))
    return {
        "folds": [
            {"run": fold.run} | {key: fold.summary[key] for key in ("overall", "questions")}
            for fold in folds
        ],
        "overall": round(mean, 2),
        "interval": [round(low, 2), round(high, 2)],
        "questions": len(each),
        **{key: value for key, value in folds[0].summary.items() if key in ("rule", "answer_map")},
        "left_out": folds[0].left_out,
    }


def folds_table(result: dict[str, Any]) -> str:
    lines = [
        f"{fold['overall']:6.2f}  {fold['run']}, {fold['questions']:,} questions"
        for fold in result["folds"]
    ]
    low, high = result["interval"]
    left_out = f"; {result['left_out']:,} were left out" if result["left_out"] else ""
    total = f"{result['overall']:6.2f}  pooled [95% interval {low:.2f} to {high:.2f}]"
    rule = scored_by(result)
    return "\n".join(
        [*lines, f"{total}, {result['questions']:,} questions{left_out}", f"Scored by {rule}."]
    )
