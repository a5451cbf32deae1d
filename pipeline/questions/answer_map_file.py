"""Reading --answer-map."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.answers import answer_class
from pipeline.questions.cells import text_of
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.files import decode_json, extension, read_bytes
from pipeline.questions.formats.records import read_batches
from pipeline.system.files import printable

# Any other header is read as one more pair, which merges nothing. These words could be answers.
HEADER = re.compile(
    r"(old|wrong|before|raw|bad|key|original|source|input|spelling),"
    r"(new|right|after|good|value|target|output|answer|(correct|clean|fix|normali[sz]|merg)(e?d)?)"
)
TOO_WIDE = "it has more than two cells. Remove other columns, and quote an answer that has a comma"
FORM = "--answer-map takes a table of two columns: a spelling, and the answer that it means."


def read_answer_map(given: Any) -> AnswerMap | None:
    """From a table, or from a dict of spellings, which may be in a JSON file."""
    if given is None or isinstance(given, AnswerMap):
        return given
    name, meant = "answer_map", dict[str, str]()
    if not isinstance(given, Mapping):
        if not (isinstance(given, str | os.PathLike) and Path(given).is_file()):
            raise PipelineError(f"There is no file {given}. {FORM}")
        name = printable((path := Path(given)).name)
        if extension(path) not in (".jsonl", ".ndjson"):  # whose one object is a row
            with suppress(ValueError):
                given = decode_json(read_bytes(path), dict)
    pairs = _of_mapping(name, given) if isinstance(given, Mapping) else _of_table(path)
    if not pairs:
        raise PipelineError(f"{name} has no row with two cells. {FORM}")
    for spelling, answer in pairs:
        first = meant.setdefault(answer_class(spelling), answer)
        if answer_class(first) != answer_class(answer):
            raise PipelineError(
                f"In {name}, '{spelling}' means both '{first}' and '{answer}'. Keep one of the "
                "rows; or if the answer that is meant stands first, swap the columns."
            )
    return AnswerMap.of(name, pairs)


def _of_mapping(name: str, means: Mapping[Any, Any]) -> list[tuple[str, str]]:
    try:
        return list(filter(all, ((text_of(key), text_of(value)) for key, value in means.items())))
    except ValueError as error:
        raise PipelineError(
            f'{name}: {error}. Give each spelling its answer, as in {{"xray": "x-ray"}}.'
        ) from None


def _of_table(path: Path) -> list[tuple[str, str]]:
    """No field is named `group` by itself, so no row is taken for a header."""
    pairs = []
    for batch in read_batches(path, Reading({"group": "1"}, "all", ("group",))):
        for at, number in enumerate(batch.numbers):
            try:
                spelling, answer, *more = [*map(text_of, batch.record(at).values()), "", ""]
                if at in batch.problems or any(more):
                    raise ValueError(batch.problems.get(at, TOO_WIDE))
            except ValueError as error:
                raise PipelineError(f"{path}, row {number}: {error}. {FORM}") from None
            pairs += [(spelling, answer)] if spelling and answer else []
    has_header = pairs and HEADER.fullmatch(",".join(map(answer_class, pairs[0])))
    return pairs[1:] if has_header else pairs
