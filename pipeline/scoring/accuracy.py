"""What answers score, by our equality or the official VQA rules. docs/scoring.md defines them."""

from collections.abc import Callable, Mapping, Sequence
from decimal import ROUND_HALF_UP, Decimal
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import PipelineError, unknown
from pipeline.questions.answers import answer_class
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.memory import saved_rows
from pipeline.questions.table import CAUSES, FEWEST_VOTES, Split, distinct, flat_answers
from pipeline.scoring.answer_text import normalize, punctuation, trim
from pipeline.scoring.results import Results, match_results

OFFICIAL_RULES = ("2021", "2016")
RULES = (*OFFICIAL_RULES, "exact", "consensus")
OFFICIAL = {"vqa": "2021", "vizwiz": "2016"}  # the rule of each data set's own scorer
IN_WORDS = {
    "2021": "the official VQA accuracy, 2021 rule",
    "2016": "the official VQA accuracy, 2016 rule",
    "consensus": "the VQA accuracy's formula, ignoring only case and spacing",
    "exact": "exact match with any reference, ignoring only case and spacing",
    "exact-vqa": "exact match after the official VQA scorer's steps",
}


def score(
    results: Results,
    data: Any = None,
    split: str | None = None,
    rule: str | int | None = None,
    per_question: bool = False,
    columns: str | Mapping[str, object] | None = None,
    answer_keys: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: Any = None,
) -> dict[str, Any]:
    """Score a results file, its list of records, or a mapping from question id to answer."""
    with saved_rows(data, columns, pictures=False) as rows:
        found = find_data(rows.data, (), columns, answer_keys, None, splits, answer_map)
        questions = found.choose(split)
    questions, answers = match_results(results, questions)
    summary = summarize(questions, answers, None if rule is None else str(rule), per_question)
    return summary | questions.omissions


def is_official(split: Split) -> bool:
    """Whether the official scorer's steps were made for this split's answers."""
    return split.kind in OFFICIAL


def official_rule(split: Split, rule: str | None) -> str | None:
    """Which of the official scorer's rules compares the answers, if either does."""
    rule = rule or OFFICIAL.get(split.kind)
    return rule if rule in OFFICIAL_RULES else None


def by_votes(table: pa.Table, rule: str | None = None) -> NDArray[np.bool_]:
    """For each question, whether its references count as votes. Otherwise any one is right."""
    many = pc.list_value_length(table["answers"]).to_numpy() >= FEWEST_VOTES
    return many & (rule != "exact" if rule else ~table["alternatives"].to_numpy())


def left_out_notes(result: Mapping[str, Any]) -> list[str]:
    """What a score does not cover, from the counts beside it."""
    causes = {"left_out": "ask about pictures that are missing", **CAUSES}
    return [
        f"The score leaves out {result[key]:,} more of the questions, which {cause}."
        for key, cause in causes.items()
        if result.get(key)
    ]


def rule_in_words(rule_name: str) -> str:
    """Explain a summary's `rule`."""
    many, _, few = rule_name.partition("+")
    return IN_WORDS[many] + (f"; with fewer than four references, {IN_WORDS[few]}" if few else "")


def scored_by(result: Mapping[str, Any]) -> str:
    """All that decides what counts as right."""
    words = rule_in_words(result["rule"])
    if name := result.get("answer_map"):
        words += f", with answers merged by {name}"
    return words + (f" ({result['unmerged']:.2f} without it)" if "unmerged" in result else "")


def summarize(
    split: Split,
    answers: Sequence[str],
    rule: str | None = None,
    per_question: bool = False,
    *,
    scores: NDArray | None = None,
) -> dict[str, Any]:
    """Percentages, under the official scorer's keys. `scores` spares `question_scores` again."""
    table = split.table
    if scores is None:
        scores = question_scores(split, answers, rule)
    few = ~by_votes(table, rule)
    for_many = rule or OFFICIAL.get(split.kind, "consensus")
    for_few = "exact-vqa" if rule in OFFICIAL_RULES else "exact"
    summary = {
        "overall": mean_score(scores),
        "perAnswerType": _by_type(scores, table["answer_type"]),
        "perQuestionType": _by_type(scores, table["question_type"]),
        "rule": for_few if few.all() else f"{for_many}+{for_few}" if few.any() else for_many,
        "questions": len(scores),
    }
    if split.answer_map:
        unmerged = summarize(split.as_written(), answers, rule)["overall"]
        summary |= {"answer_map": split.answer_map.name, "unmerged": unmerged}
    if per_question:
        rounded = {value: _round(100 * value) for value in set(scores.tolist())}
        summary["perQuestion"] = dict(
            zip(table["id"].to_pylist(), map(rounded.get, scores.tolist()), strict=True)
        )
    return summary


def question_scores(
    split: Split, answers: Sequence[str], rule: str | None = None
) -> NDArray[np.float64]:
    """Each question's score, from 0 to 1. Without a `rule`, by the one that suits the split."""
    if rule is not None and rule not in RULES:
        raise unknown("rule", rule, RULES)
    if not split.answered:
        raise PipelineError(f"The split '{split.name}' has no answers, so it cannot be scored.")
    if split.answer_map:
        answers = split.answer_map.apply(answers, split.table["choices"])
    flat, owner = flat_answers(split.table)
    texts, codes = distinct(pa.chunked_array([*flat.chunks, pa.array(answers, pa.string())]))
    references, predicted = codes[: len(owner)], codes[len(owner) :][owner]
    numbers: dict[str, int] = {}

    @cache
    def after(step: Callable[[str], str]) -> NDArray[np.int32]:
        """Text is processed once for each distinct answer."""
        return np.array([numbers.setdefault(step(t), len(numbers)) for t in texts], np.int32)

    def equal(step: Callable[[str], str]) -> NDArray[np.bool_]:
        return after(step)[references] == after(step)[predicted]

    counts = np.bincount(owner)
    few = ~by_votes(split.table, rule)
    if official := official_rule(split, rule):
        light = after(trim if official == "2021" else str)[references]
        first = (np.cumsum(counts) - counts)[owner]
        differ = (np.bincount(owner, light != light[first]) > 0)[owner]
        if official == "2021":
            match = np.where(differ, equal(normalize), equal(trim))
        else:
            match = np.where(differ, after(punctuation)[references], light)
            match = match == after(normalize)[predicted]
        if few.any():
            match = np.where(few[owner], equal(normalize if rule else answer_class), match)
    else:
        match = equal(answer_class)
    matches = np.bincount(owner, match)
    # bincount adds in order, as the official scorer does, so even its rounding is reproduced.
    consensus = np.bincount(owner, np.minimum(1, (matches[owner] - match) / 3)) / counts
    return np.where(few, matches > 0, consensus)


def soft_score(matches: NDArray, references: NDArray, votes: NDArray | bool = True) -> NDArray:
    """The score of an answer that `matches` of the `references` gave: `question_scores`' mean."""
    left_in, left_out = np.minimum(1, matches / 3), np.minimum(1, (matches - 1) / 3)
    consensus = (matches * left_out + (references - matches) * left_in) / references
    return np.where(votes & (references >= FEWEST_VOTES), consensus, 1.0)


def mean_score(scores: NDArray) -> float:
    """In points, rounded as the official scorer does."""
    return _means(scores, np.zeros(len(scores), np.intp))[0]


def _round(value: float) -> float:
    """As Python 2 did: a tie goes away from zero."""
    return float(Decimal(value).quantize(Decimal("0.01"), ROUND_HALF_UP))


def _means(scores: NDArray, groups: NDArray) -> list[float]:
    return [_round(mean) for mean in 100 * np.bincount(groups, scores) / np.bincount(groups)]


def _by_type(scores: NDArray, types: pa.ChunkedArray) -> dict[str, float]:
    names, groups = distinct(types)
    means = zip(names, _means(scores, groups), strict=True)
    return {name: mean for name, mean in sorted(means) if name}
