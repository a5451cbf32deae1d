"""Cross-validation: a run for each fold, which chooses its epoch on a tenth of the other folds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.runs.evaluation import Evaluation, evaluate_on
from pipeline.runs.folder import Run, is_run
from pipeline.runs.predictor import TrainedRun
from pipeline.runs.splits import FOLD
from pipeline.scoring.accuracy import rule_in_words, summarize
from pipeline.scoring.intervals import paired_difference
from pipeline.settings import Asked
from pipeline.system.console import say
from pipeline.training.distributed import Ranks
from pipeline.training.train import DataOptions, check_job, job_on, train_job, training_job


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

    def scored(fold: int) -> Evaluation:
        say(f"\nFold {fold} of {count}")
        job = job_on(fold_path(path, fold), asked, data, store, options.skip_missing, (fold, count))
        train_job(job, ranks)
        ranks.on_leader(lambda: None)  # until it has written the weights
        model = TrainedRun.of(run := Run(job.path), ranks.device, trust_code=True)
        return evaluate_on(run, model, data, job.splits.read(FOLD), [store])

    return {"run": str(path)} | pooled(map(scored, range(1, count + 1)))


def pooled(evaluations: Iterable[Evaluation]) -> dict[str, Any]:
    """Each fold's score, and that of all their questions with its 95% interval."""
    folds, scores, units, offset = [], [], [], 0
    for done in evaluations:
        summary = summarize(done.split, done.answers, done.rule)
        folds.append(
            {"run": str(done.run.path)} | {k: summary[k] for k in ("overall", "questions")}
        )
        scores.append(done.scores)
        units.append(done.units + offset)
        offset = int(units[-1].max()) + 1
    each = np.concatenate(scores)
    mean, low, high = paired_difference(each, 0 * each, np.concatenate(units))
    return {
        "folds": folds,
        "overall": round(mean, 2),
        "interval": [round(low, 2), round(high, 2)],
        "questions": len(each),
        "rule": summary["rule"],
        "left_out": done.located.skipped,
    }


def folds_table(result: dict[str, Any]) -> str:
    lines = [
        f"{fold['overall']:6.2f}  {fold['run']}, {fold['questions']:,} questions"
        for fold in result["folds"]
    ]
    low, high = result["interval"]
    left_out = f"; {result['left_out']:,} were left out" if result["left_out"] else ""
    total = f"{result['overall']:6.2f}  pooled [95% interval {low:.2f} to {high:.2f}]"
    rule = rule_in_words(result["rule"])
    return "\n".join(
        [*lines, f"{total}, {result['questions']:,} questions{left_out}", f"Scored by {rule}."]
    )
