"""What a report says about runs, as plain data."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.encoders.images import BadImageError, content_key, decode, read_image
from pipeline.errors import PipelineError
from pipeline.questions.table import distinct
from pipeline.runs.answering import answer_texts, predict
from pipeline.runs.evaluation import Evaluation, voices_on
from pipeline.runs.plot import spotlight
from pipeline.scoring.accuracy import question_scores, summarize
from pipeline.scoring.intervals import paired_difference
from pipeline.settings import flat

# These keep the page under 10 MB for a split of any size.
GALLERY, THUMBNAIL, TYPES, CONFUSIONS, TEXT = 240, 224, 200, 20, 200
SEED = 0


def scores_of(done: Evaluation, rule: str | None) -> NDArray:
    return question_scores(done.split, done.answers, rule)


def analyse(done: Evaluation, images: Path | None) -> dict[str, Any]:
    run, table = done.run, done.split.table
    rule = done.rule
    summary, scores = summarize(done.split, done.answers, rule), scores_of(done, rule)
    by_type = {}
    for key, column in (("perAnswerType", "answer_type"), ("perQuestionType", "question_type")):
        counts = Counter(table[column].to_pylist())
        names = sorted(summary[key], key=lambda name: -counts[name])[:TYPES]
        by_type[column] = [(name[:TEXT], counts[name], summary[key][name]) for name in names]
    wrong = np.flatnonzero(scores == 0)
    expected = (max(given, key=given.count) for given in table["answers"].take(wrong).to_pylist())
    confusions = Counter(zip(expected, (done.answers[row] for row in wrong), strict=True))
    return {
        "run": str(run.path),
        "split": done.split.name,
        "summary": summary,
        "trained_on": done.overlap.questions,
        "history": run.history(),
        "by_type": by_type,
        "confusions": [(a[:TEXT], b[:TEXT], n) for (a, b), n in confusions.most_common(CONFUSIONS)],
        "other_image": _with_other_images(done, rule),
        "gallery": _gallery(done, scores, images),
        "settings": flat(run.manifest.model, run.manifest.recipe, run.manifest.tuning),
    }


def _with_other_images(done: Evaluation, rule: str | None) -> float | None:
    """The accuracy when each image's questions go to another image of the split."""
    images = done.located.images
    if len(images.keys) < 2:
        return None
    order = np.random.default_rng(SEED).permutation(len(images.keys))
    other = np.empty_like(order)
    other[order] = np.roll(order, 1)  # one cycle, so no image keeps its own questions
    swapped = replace(images, of_question=other[images.of_question])
    voices = voices_on(done.model, done.located, done.stores, swapped)
    answers = answer_texts(voices[0].examples, predict(voices, done.model.device).best)
    return summarize(done.split, answers, rule)["overall"]


def _gallery(done: Evaluation, scores: NDArray, folder: Path | None) -> list[dict[str, Any]]:
    """A random sample, as evenly right and wrong as the split allows."""
    order = np.random.default_rng(SEED).permutation(len(scores))
    is_right = scores[order] > 0
    turn = np.where(is_right, np.cumsum(is_right), np.cumsum(~is_right))
    rows, cards = order[np.argsort(turn, kind="stable")[:GALLERY]], []
    for some in np.array_split(rows, -(-len(rows) // 16)):
        records = done.split.table.take(some).to_pylist()
        explained = done.model.explain_rows(done.voices, some, 1)
        for row, record, explanation in zip(some, records, explained, strict=True):
            picture = _thumbnail(done, done.located.images.of_question[row], folder)
            if picture is not None and explanation.attention is not None:
                picture = spotlight(picture, explanation.attention)
            humans = Counter(answer[:TEXT] for answer in record["answers"]).most_common(10)
            card = {key: record[key][:TEXT] for key in ("image", "answer_type", "question_type")}
            card |= {"question": record["question"], "answer": done.answers[row][:TEXT]}
            card |= {"score": 100 * scores[row], "humans": humans}
            cards.append(card | {"picture": picture and _as_jpeg(picture)})
    return cards


def _thumbnail(done: Evaluation, number: int, folder: Path | None) -> Image.Image | None:
    """None unless the very picture that was extracted can be found."""
    name = done.located.images.names[number]
    entry = done.stores[0].index[name]
    try:
        content = read_image(Path(folder or entry.origin, name))
        if content_key(content) != entry.key:
            return None
        picture = decode(content)
    except BadImageError:
        return None
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return picture


def _as_jpeg(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()


def compare(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """Each run beside the first, all under the first one's rule."""
    first = evaluations[0]
    rule, images = first.rule, distinct(first.split.table["image"])[1]
    reference, rows = scores_of(first, rule), []
    for done in evaluations:
        if not done.split.table.equals(first.split.table):
            raise PipelineError(
                f"{first.run.path} and {done.run.path} have different "
                f"'{first.split.name}' questions. Give both the same with --data."
            )
        row = {"run": str(done.run.path), "history": done.run.history()}
        row |= {"overall": summarize(done.split, done.answers, rule)["overall"]}
        gap = None if done is first else paired_difference(scores_of(done, rule), reference, images)
        rows.append(row | {"difference": gap, "trained_on": done.overlap.questions})
    return rows
