"""The user's own rows, each with its prediction and score."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.inference.replies import Outcome
from pipeline.questions.answers import answer_class
from pipeline.questions.dataset import DataSet
from pipeline.questions.rows import own_cells
from pipeline.questions.table import Split, flat_answers
from pipeline.scoring import writers
from pipeline.scoring.accuracy import question_scores
from pipeline.system.outputs import check_output, writing

if TYPE_CHECKING:
    from pipeline.inference.evaluation import Answered

SUBJECT, OPTION = "the details of a score", "--details"


def check_details(path: Path) -> None:
    check_output(path, SUBJECT, OPTION)
    writers.check_name(path, OPTION)


def details_of(
    data: DataSet,
    split: Split,
    answers: Sequence[str],
    rule: str | None,
    done: Answered | None = None,
) -> writers.Content:
    """`done` has what only a model can say of its answers. A results file has none."""
    added: dict[str, Sequence[Any]] = {"prediction": answers}
    added |= dict.fromkeys(("confidence", "score", "answer_was_trained"), [None] * len(split))
    if split.answered:
        added["score"] = np.round(100 * question_scores(split, answers, rule), 2).tolist()
    if done is not None:
        added |= _from_model(done)
    names, own = own_cells(data, split.table)

    def records() -> Iterator[list[Any]]:
        for cells, *ours in zip(own, *added.values(), strict=True):
            yield [*map(cells.get, names), *ours]

    source = data.sources[split.table["file"][0].as_py()].path
    return writers.Content(writers.output_names(names, [*added]), records, source)


def _from_model(done: Answered) -> dict[str, list[Any]]:
    rows = [
        Outcome(None, round(sure, 6), unfamiliar=" ".join(kinds)).as_row(0, done.model.calibrated)
        for sure, kinds in zip(done.confidence.tolist(), done.unfamiliar, strict=True)
    ]
    # As `predict` has them.
    shared = [name for name in ("confidence", "unfamiliar", "probability") if name in rows[0]]
    columns: dict[str, list[Any]] = {name: [row[name] for row in rows] for name in shared}
    if done.split.answered:
        known, answer_map = done.model.vocabulary.answers, done.split.answer_map
        classes = set(map(answer_class, [*known, *(answer_map.apply(known) if answer_map else ())]))
        references, owner = flat_answers(done.split.table)
        is_known = [answer_class(answer) in classes for answer in references.to_pylist()]
        columns["answer_was_trained"] = (np.bincount(owner, is_known) > 0).tolist()
    return columns


def write_details(path: Path, content: writers.Content, rows: int) -> None:
    writers.check_size(path, rows, content.names)
    for number, record in enumerate(content.records(), 2):
        writers.check_cells(path, number, record)
    with writing(path, SUBJECT) as scratch:
        writers.write(scratch, path, content)
