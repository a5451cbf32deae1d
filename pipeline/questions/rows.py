"""A table's own rows, in order, for a command that answers each and writes it out again."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.cells import Embedded, Formatted
from pipeline.questions.column_roles import ColumnRoles
from pipeline.questions.columns import Columns, find_fields, parse_columns
from pipeline.questions.discovery import find_data
from pipeline.questions.discovery.candidates import picture_folder
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.records import peek, read_batches
from pipeline.questions.tokens import question_problem
from pipeline.system.console import silenced

HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    number: int  # in the file
    cells: dict[str, Any]  # under every name of `Rows.names`; an embedded picture is its path
    image: str
    question: str
    choices: list[str]
    error: str | None  # why the row cannot be answered


def columns_for(path: Path, columns: Columns) -> dict[str, str]:
    """The --columns under which a file means what it does to `eval`, within its data set."""
    with suppress(PipelineError), silenced():
        if len(find_fields(peek(path, columns).columns, columns).get("answer", ())) > 1:
            data = find_data(path, (), columns)
            return dict(data.columns_for(data.named or data.sources[0]))
    return dict(columns)


class Rows:
    """Opening reads the file through once, so that a fault of the whole file shows at once."""

    def __init__(
        self, path: Path, columns: str | Mapping[str, object] | None = None, earlier: bool = False
    ) -> None:
        self._path, self._reading = path, Reading(parse_columns(columns), "all", earlier=earlier)
        names: dict[str, None] = {}
        self._count = 0
        for batch in read_batches(path, Reading(self._reading.columns, "peek")):
            names |= dict.fromkeys(batch.columns)
            self._count += len(batch.numbers)
        if not self._count:
            raise PipelineError(f"{path} holds no questions.")
        self.names = list(names)
        self._fields = self._reading.required(path, self.names)
        self.image_column = self._fields["image"][0]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        folder, empty = picture_folder(self._path), dict.fromkeys(self.names)
        for batch in read_batches(self._path, self._reading):
            roles = ColumnRoles(self._path, batch, self._fields, self._reading.earlier)
            images, questions = roles.images(folder), roles.questions()
            for at, choices in enumerate(roles.choices()):
                error = batch.problems.get(at) or question_problem(questions[at])
                if HALF_CHARACTER.search("".join([images[at], questions[at], *choices])):
                    error = "it holds half a character, such as a broken emoji"
                cells = empty | {name: _own(cell) for name, cell in batch.record(at).items()}
                error = error or (None if images[at] else "the image is empty")
                yield Row(batch.numbers[at], cells, images[at], questions[at], choices, error)


def _own(cell: Any) -> Any:
    if isinstance(cell, Formatted):  # a date stays a date, for the workbook that is written
        return cell.text if cell.text and type(cell.value) in (int, float) else cell.value
    if isinstance(cell, list) and any(isinstance(item, Embedded) for item in cell):
        return list(map(_own, cell))
    return cell.path if isinstance(cell, Embedded) else cell
