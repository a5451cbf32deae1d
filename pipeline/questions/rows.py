"""A table's own rows, in order, for a command that answers each and writes it out again."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import PipelineError
from pipeline.questions.cells import Embedded, Formatted
from pipeline.questions.choices import EARLIER
from pipeline.questions.column_roles import ColumnRoles
from pipeline.questions.columns import parse_columns
from pipeline.questions.dataset import DataSet, QuestionFile
from pipeline.questions.discovery.candidates import picture_folder
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.records import read_batches
from pipeline.questions.matching import CONTENT
from pipeline.questions.tokens import question_problem
from pipeline.system.files import printable

JOINED = ["id", "image", "question", "answers", "answer_type", "question_type"]
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    number: int  # in the file
    cells: dict[str, Any]  # under every name of `Rows.names`; an embedded picture is its path
    image: str
    question: str
    choices: list[str]
    error: str | None  # why the row cannot be answered
    split: str = ""  # its cell in the split column


class Rows:
    """Opening reads the file through once, so that a fault of the whole file shows at once."""

    def __init__(
        self, path: Path, columns: str | Mapping[str, object] | None = None, earlier: bool = False
    ) -> None:
        self._path, self._reading = path, Reading(parse_columns(columns), "all", earlier=earlier)
        names: dict[str, None] = {}
        self._count, self._stamp = 0, _stamp(path)
        for batch in read_batches(path, Reading(self._reading.columns, "peek")):
            names |= dict.fromkeys(batch.columns)
            self._count += len(batch.numbers)
        if not self._count:
            raise PipelineError(f"{path} holds no questions.")
        self.names = list(names)
        self._fields = self._reading.required(path, self.names)

    @classmethod
    def of(cls, data: DataSet, source: QuestionFile) -> Rows:
        """The file as its data set reads it."""
        return cls(source.path, data.columns_for(source), data.remembered == EARLIER)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        yield from islice(self._read(), len(self))
        if _stamp(self._path) != self._stamp:
            raise PipelineError(
                f"{self._path} changed while it was being answered. Repeat the command."
            )

    def _read(self) -> Iterator[Row]:
        folder, empty = picture_folder(self._path), dict.fromkeys(self.names)
        image_column, split_column = (
            self._fields.get(role, ("",))[0] for role in ("image", "split")
        )
        for batch in read_batches(self._path, self._reading):
            roles = ColumnRoles(self._path, batch, self._fields, self._reading.earlier)
            images, questions = roles.images(folder), roles.questions()
            for at, choices in enumerate(roles.choices()):
                number, image, question = batch.numbers[at], images[at], questions[at]
                error = batch.problems.get(at) or question_problem(question)
                if HALF_CHARACTER.search("".join([image, question, *choices])):
                    error = "it holds half a character, such as a broken emoji"
                error = error or (None if image else "the image is empty")
                cells = empty | {name: _own(cell) for name, cell in batch.record(at).items()}
                if image.startswith(CONTENT):  # in place of its bytes: its path, or else FILE#ROW
                    cell = cells[image_column]
                    path = next(filter(None, cell if isinstance(cell, list) else [cell]), None)
                    cells[image_column] = path or f"{printable(self._path.name)}#{number - 1}"
                split = str(cells.get(split_column) or "")
                yield Row(number, cells, image, question, choices, error, split)


def own_cells(data: DataSet, table: pa.Table) -> tuple[list[str], list[dict[str, Any]]]:
    """The user's columns, and their cells for each row of a split's table.

    Where a layout keeps the answers apart from the questions, they are brought together.
    """
    names, records = dict[str, None](), [dict[str, Any]() for _ in range(len(table))]
    files = table["file"].to_numpy()
    for file in np.unique(files).tolist():
        source, places = data.sources[file], np.flatnonzero(files == file)
        if source.names:
            rows = Rows.of(data, source)
            place_of = dict(zip(table["record"].take(places).to_pylist(), places, strict=True))
            names |= dict.fromkeys(rows.names)
            for record, row in enumerate(rows):
                if record in place_of:
                    records[place_of[record]] = row.cells
        if source.annotations or not source.names:
            joined = table.take(places).select(JOINED[3 * bool(source.names) :])
            names |= dict.fromkeys(joined.column_names)
            for place, more in zip(places, joined.to_pylist(), strict=True):
                records[place] = more | records[place]
    return list(names), records


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns


def _own(cell: Any) -> Any:
    if isinstance(cell, Formatted):  # a date stays a date, for the workbook that is written
        return cell.text if cell.text and type(cell.value) in (int, float) else cell.value
    if isinstance(cell, list) and any(isinstance(item, Embedded) for item in cell):
        return list(map(_own, cell))
    return cell.path if isinstance(cell, Embedded) else cell
