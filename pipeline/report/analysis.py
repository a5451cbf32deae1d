"""A report's scores and tables, as plain data."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.runs.evaluation import Evaluation
from pipeline.runs.scores import scored
from pipeline.scoring.accuracy import question_scores, summarize
from pipeline.scoring.answer_text import answer_class
from pipeline.scoring.intervals import paired_difference

CONFUSIONS = 50


def summary(done: Evaluation) -> dict[str, Any]:
    facts = {"split": done.split.name, "left_out": done.located.skipped} | done.split.omissions
    return scored(done.split, done.answers, done.rule, done.units) | facts


def counted(answers: Sequence[str]) -> list[tuple[str, int]]:
    """The commonest first, each class in its first spelling."""
    spellings: dict[str, str] = {}
    return Counter(spellings.setdefault(answer_class(a), a) for a in answers).most_common()


def confusions(done: Evaluation) -> list[tuple[str, str, int]]:
    """What was expected, what was answered, and how often."""
    spellings: dict[str, str] = {}
    spelt = cache(lambda answer: spellings.setdefault(answer_class(answer), answer))
    wrong = np.flatnonzero(done.scores == 0)
    given = ([*map(spelt, each)] for each in done.split.table["answers"].take(wrong).to_pylist())
    expected = (max(each, key=each.count) for each in given)
    pairs = Counter(zip(expected, (spelt(done.answers[row]) for row in wrong), strict=True))
    return [(*pair, count) for pair, count in pairs.most_common(CONFUSIONS)]


def check_comparable(evaluations: Sequence[Evaluation]) -> None:
    first = evaluations[0]
    if not first.split.answered:
        raise PipelineError(
            f"'{first.split.name}' has no answers, so there is nothing to report. Choose another "
            "--split, or answer its questions with `pipeline eval` or `pipeline predict`."
        )
    for done in evaluations[1:]:
        if not done.split.table.equals(first.split.table):
            raise PipelineError(
                f"{first.run.path} and {done.run.path} have different "
                f"'{first.split.name}' questions. Give both the same with --data."
            )


def beside(first: Evaluation, other: Evaluation) -> tuple[float, dict[str, float]]:
    """The other's accuracy under the first one's rule, and how far it is ahead."""
    scores = question_scores(first.split, other.answers, first.rule)
    gap = paired_difference(scores, first.scores, first.units)
    return summarize(first.split, other.answers, first.rule, scores=scores)[
        "overall"
    ], gap._asdict()


def compare(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    first, rows = evaluations[0], []
    for done in evaluations:
        overall, gap = (first.overall, None) if done is first else beside(first, done)
        rows.append({"run": str(done.run.path), "overall": overall, "difference": gap})
    return rows
