"""A report's scores and tables, as plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.inference.api import scored
from pipeline.inference.evaluation import Evaluation
from pipeline.questions.answers import answer_class
from pipeline.scoring.accuracy import question_scores, summarize
from pipeline.scoring.intervals import paired_difference

CONFUSIONS = 50
Content = tuple[Any, ...]  # a question's text, picture, answers and choices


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


def comparable(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Each with its answers in the first one's order. Ids and file names may differ."""
    first, aligned = evaluations[0], list(evaluations[:1])
    if not first.split.answered:
        raise PipelineError(
            f"'{first.split.name}' has no answers, so there is nothing to report. Choose another "
            "--split, or answer its questions with `pipeline eval` or `pipeline predict`."
        )
    ours = _contents(first) if len(evaluations) > 1 else []
    for done in evaluations[1:]:
        places: dict[Content, list[int]] = {}
        for at, content in reversed(list(enumerate(theirs := _contents(done)))):
            places.setdefault(content, []).append(at)
        if odd := (Counter(ours) - Counter(theirs)) or (Counter(theirs) - Counter(ours)):
            raise PipelineError(
                f"{first.run.path} and {done.run.path} have different '{first.split.name}' "
                f"questions ({len(ours):,} and {len(theirs):,}). For one, '{next(iter(odd))[0]}' "
                "does not have the same picture, answers and choices in both. Give both the same "
                "questions with --data."
            )
        order = np.array([places[content].pop() for content in ours])
        answers = [done.answers[at] for at in order]
        located, confidence = done.located.take(order), done.confidence[order]
        aligned.append(replace(done, located=located, answers=answers, confidence=confidence))
    return aligned


def _contents(done: Evaluation) -> list[Content]:
    table = done.split.table
    lists = (map(tuple, map(sorted, table[name].to_pylist())) for name in ("answers", "choices"))
    pictures = done.located.images.each_key()
    return list(zip(table["question"].to_pylist(), pictures, *lists, strict=True))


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
