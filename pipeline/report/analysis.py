"""A report's scores and tables, as plain data."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.inference.api import scored
from pipeline.inference.evaluation import Answered
from pipeline.questions.answers import answer_class
from pipeline.questions.spellings import tally
from pipeline.scoring.accuracy import mean_score, question_scores
from pipeline.scoring.breakdown import Groups, scores_by
from pipeline.scoring.intervals import paired_difference

CONFUSIONS = 50


class Confusion(NamedTuple):
    expected: str
    answered: str
    rows: list[int]


def summary(done: Answered, groups: Groups | None) -> dict[str, Any]:
    facts = {"split": done.split.name, "left_out": done.located.skipped} | done.split.omissions
    return scored(done.split, done.answers, done.rule, done.units, groups=groups) | facts


def confusions(done: Answered) -> list[Confusion]:
    """The commonest first."""
    spellings, rows = dict[str, str](), defaultdict[tuple[str, ...], list[int]](list)
    wrong = np.flatnonzero(done.scores == 0)
    for row, given in zip(
        wrong.tolist(), done.split.table["answers"].take(wrong).to_pylist(), strict=True
    ):
        pair = (tally(given)[0][0], done.answers[row])
        rows[tuple(spellings.setdefault(answer_class(a), a) for a in pair)].append(row)
    commonest = sorted(rows, key=lambda pair: -len(rows[pair]))[:CONFUSIONS]
    return [Confusion(pair[0], pair[1], rows[pair]) for pair in commonest]


def compare(evaluations: Sequence[Answered], groups: Groups | None) -> list[dict[str, Any]]:
    """Each one's accuracy under the first one's rule, and how far it is ahead of the first."""
    first, *others = evaluations
    rows: list[dict[str, Any]] = [
        {"run": str(first.run.path), "overall": first.overall, "difference": None}
    ]
    for done in others:
        scores = question_scores(first.split, done.answers, first.rule)
        gap = paired_difference(scores, first.scores, first.units)._asdict()
        rows.append({"run": str(done.run.path), "overall": mean_score(scores), "difference": gap})
        if groups:
            rows[-1]["by"] = scores_by(groups, scores, first.units, first.scores)
    return rows
