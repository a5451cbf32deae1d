"""What a score is to be held against: guessing, not looking, and the most that it could be."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.inference.answering import answer_texts, predict
from pipeline.inference.evaluation import Answered, Evaluation, inputs_on
from pipeline.priors import prior_class
from pipeline.questions.answers import answer_class
from pipeline.questions.table import distinct, flat_answers
from pipeline.scoring.accuracy import mean_score, official_rule, question_scores, summarize
from pipeline.scoring.answer_text import normalize
from pipeline.scoring.intervals import paired_difference

BLIP_SAMPLE, SEED = 300, 0  # each question with another picture costs a pass of BLIP


def figures(done: Answered, blind: Answered | None) -> dict[str, Any]:
    result: dict[str, Any] = {"question_only": None, "gain": None}
    if blind is not None:
        scores = question_scores(done.split, blind.answers, done.rule)
        gain = paired_difference(done.scores, scores, done.units)
        result = {"question_only": mean_score(scores), "gain": gain._asdict()}
    for name, answers in (("commonest", _commonest(done)), ("ceiling", _best_possible(done))):
        result[name] = summarize(done.split, answers, done.rule)["overall"]
    return result | _with_other_images(done)


def _offered(done: Answered) -> dict[int, list[str]]:
    """The choices, by row, of the questions that have any."""
    return {row: some for row, some in enumerate(done.split.table["choices"].to_pylist()) if some}


def _commonest(done: Answered) -> list[str]:
    """The commonest training answer; among choices, the one that was commonest."""
    vocabulary = done.model.vocabulary
    answers = vocabulary.answers[:1] * len(done.split)
    for row, choices in _offered(done).items():
        ranks = vocabulary.answer_numbers(choices) % (len(vocabulary.answers) + 1)  # -1 goes last
        answers[row] = choices[int(ranks.argmin())]
    return answers


def _best_possible(done: Answered) -> list[str]:
    """For each question, of all that the model could have answered, what scores most."""
    known = done.model.vocabulary.answers
    known = done.split.answer_map.apply(known) if done.split.answer_map else known
    same = normalize if official_rule(done.split, done.rule) else answer_class
    numbers = {same(answer): at for at, answer in reversed([*enumerate(known)])}
    flat, owner = flat_answers(done.split.table)
    texts, codes = distinct(flat)
    number = np.array([numbers.get(same(text), -1) for text in texts])[codes]
    pairs, counts = np.unique((owner * len(known) + number)[number >= 0], return_counts=True)
    answers = list(done.answers)
    for pair in pairs[np.argsort(counts, kind="stable")].tolist():  # the most agreed on comes last
        answers[pair // len(known)] = known[pair % len(known)]
    for row, choices in _offered(done).items():
        given = [same(answer) for answer in done.split.table["answers"][row].as_py()]
        scorable = [c for c in choices if same(c) in numbers or _scores_any_choice(done)]
        answers[row] = max(scorable, key=lambda c: given.count(same(c)), default="")
    # The official rules tell some spellings apart, and the model may have had the better one.
    better = question_scores(done.split, answers, done.rule) > done.scores
    return [
        a if is_better else b for a, b, is_better in zip(answers, done.answers, better, strict=True)
    ]


def _scores_any_choice(done: Answered) -> bool:
    return all(
        has.priors or (has.model.answer_vectors and (has.sentence_units or has.has_pieces))
        for has in (run.manifest for run in done.model.members)
    )


def _with_other_images(done: Answered) -> dict[str, Any]:
    """The accuracy when each image's questions go to another image of the split."""
    images, random = done.located.images, np.random.default_rng(SEED)
    if len(images.keys) < 2 or not isinstance(done, Evaluation):
        return {"other_image": None, "other_image_questions": 0}
    order = random.permutation(len(images.keys))
    other = np.empty_like(order)
    other[order] = np.roll(order, 1)  # one cycle, so no image keeps its own questions
    rows: NDArray = np.arange(len(done.split))
    if any(prior_class(m.manifest.identity).question_share for m in done.run.members):
        rows = np.sort(random.permutation(rows)[:BLIP_SAMPLE])
    located = done.located.take(rows)
    swapped = replace(images, of_question=other[images.of_question]).take(rows)
    inputs = inputs_on(done.model, located, done.stores, swapped)
    answers = answer_texts(inputs[0], predict(done.model.ensemble, inputs, done.model.device).best)
    overall = summarize(located.split, answers, done.rule)["overall"]
    return {"other_image": overall, "other_image_questions": len(rows)}
