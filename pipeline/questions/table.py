"""The one table that every kind of question file becomes, and the checks on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import PipelineError
from pipeline.questions.tokens import MAX_WORDS, question_problem

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.string()),
        ("question", pa.string()),
        ("answers", pa.list_(pa.string())),  # empty throughout in a split without answers
        ("answer_type", pa.string()),  # "" where the data has none
        ("question_type", pa.string()),
        ("split", pa.string()),  # what a table's own split column says
    ]
)


@dataclass(frozen=True)
class Split:
    name: str
    kind: str  # vqa, vizwiz, gqa or table: decides the form of the results file
    table: pa.Table

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def answered(self) -> bool:
        return bool(self.table["answers"][0].as_py())


def make_table(columns: Mapping[str, Any], where: Callable[[int], str]) -> pa.Table:
    """Build and check the table. `where` turns a position into a file and row for messages."""
    count = len(columns["id"])
    if count == 0:
        raise PipelineError(f"{where(-1)} holds no questions.")
    blank = {name: pa.repeat("", count) for name in SCHEMA.names[4:]}
    blank["answers"] = pa.repeat(pa.scalar([], SCHEMA.field("answers").type), count)
    table = pa.table(blank | dict(columns), SCHEMA)

    def refuse(rows: NDArray, problem: str) -> None:
        if len(rows):
            others = f" ({len(rows) - 1:,} later rows too)" if len(rows) > 1 else ""
            raise PipelineError(f"{where(int(rows[0]))}: {problem}{others}. Mend or remove it.")

    def rows_where(mask: pa.ChunkedArray) -> NDArray:
        return np.flatnonzero(mask.to_numpy())

    refuse(rows_where(pc.equal(table["image"], "")), "the image is empty")
    refuse(rows_where(pc.equal(table["id"], "")), "the question's id is empty")
    # Only questions that may be empty or too long are worth tokenising here.
    questions = table["question"]
    lettered = pc.match_substring_regex(questions, "[A-Za-z]")
    doubtful = pc.or_(pc.invert(lettered), pc.greater(pc.binary_length(questions), MAX_WORDS))
    for row in rows_where(doubtful):
        if problem := question_problem(questions[row].as_py()):
            refuse(np.array([row]), problem)
    if pc.count_distinct(table["id"]).as_py() < count:
        ids, codes = distinct(table["id"])
        first = np.unique(codes, return_index=True)[1][codes]
        repeats = np.flatnonzero(first != np.arange(count))
        row = repeats[0]
        refuse(repeats, f"the id {ids[codes[row]]} is repeated from {where(int(first[row]))}")
    # A table with a split column may hold a whole split without answers.
    answered = pc.list_value_length(table["answers"]).to_numpy() > 0
    _, part = distinct(table["split"])
    expected = (np.bincount(part, answered) > 0)[part]
    refuse(np.flatnonzero(expected & ~answered), "the answer is empty, while other rows have one")
    return table


def distinct(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """The values in order of first appearance, and each row's position among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def flat_answers(table: pa.Table) -> tuple[pa.ChunkedArray, NDArray[np.intp]]:
    """Every reference answer, and the row that each belongs to."""
    counts = pc.list_value_length(table["answers"]).to_numpy()
    return pc.list_flatten(table["answers"]), np.repeat(np.arange(len(counts)), counts)
