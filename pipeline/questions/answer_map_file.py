"""Reading --answer-map."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.answers import answer_class
from pipeline.questions.cells import text_of
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.records import read_batches
from pipeline.system.files import printable

# Any other header is read as one more pair, which merges nothing. These could be answers.
HEADERS = (("old", "new"), ("wrong", "right"), ("wrong", "correct"), ("before", "after"))
FORM = "--answer-map takes a table of two columns: a spelling, and the answer that it means."


def read_answer_map(given: Any) -> AnswerMap | None:
    """From a file, or from a dict of spellings."""
    if given is None or isinstance(given, AnswerMap):
        return given
    if isinstance(given, Mapping):
        name, pairs = "answer_map", [(text_of(key), text_of(value)) for key, value in given.items()]
    elif isinstance(given, str | os.PathLike) and Path(given).is_file():
        name, pairs = printable(Path(given).name), list(_pairs(Path(given)))
    else:
        raise PipelineError(f"There is no file {given}. {FORM}")
    pairs, meant = [pair for pair in pairs if all(pair)], dict[str, str]()
    if pairs and tuple(map(answer_class, pairs[0])) in HEADERS:
        pairs.pop(0)
    if not pairs:
        raise PipelineError(f"{name} has no row with two cells. {FORM}")
    for spelling, answer in pairs:
        if answer_class(first := meant.setdefault(answer_class(spelling), answer)) != answer_class(
            answer
        ):
            raise PipelineError(
                f"In {name}, '{spelling}' means both '{first}' and '{answer}'. Keep one of the "
                "rows, with the spelling first and the answer that it means second."
            )
    return AnswerMap.of(name, pairs)


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    """No field is named `group` by itself, so no row is taken for a header."""
    for batch in read_batches(path, Reading({"group": "1"}, "all", ("group",))):
        for at, number in enumerate(batch.numbers):
            try:
                spelling, answer, *more = [*map(text_of, batch.record(at).values()), "", ""]
                if at in batch.problems or any(more):
                    raise ValueError(batch.problems.get(at, "it has more than two cells"))
            except ValueError as error:
                raise PipelineError(f"{path}, row {number}: {error}. {FORM}") from None
            yield spelling, answer
