"""The one table that every kind of question file becomes, and the checks on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from pipeline.errors import PipelineError
from pipeline.questions.tokens import MAX_WORDS, question_problem

TEXTS = pa.list_(pa.string())
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.string()),
        ("question", pa.string()),
        ("answers", TEXTS),  # empty throughout in a split without answers
        ("answer_type", pa.string()),  # this and the rest are empty where the data has none
        ("question_type", pa.string()),
        ("split", pa.string()),  # what a table's own split column says
        ("group", pa.string()),
        ("choices", TEXTS),
    ]
)


@dataclass(frozen=True)
class Split:
    name: str
    kind: str  # vqa, vizwiz, gqa or table: decides the results file's form and the usual rule
    table: pa.Table
    numbered: bool = False  # whether the ids are only row numbers
    unanswered: pa.Table | None = None  # the rows that were left out for having no answer

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def answered(self) -> bool:
        return len(self) > 0 and bool(self.table["answers"][0].as_py())

    @property
    def blank(self) -> int:
        return 0 if self.unanswered is None else len(self.unanswered)

    def filter(self, mask: ArrayLike, name: str | None = None) -> "Split":
        return replace(self, name=name or self.name, table=self.table.filter(np.asarray(mask)))


def make_table(columns: Mapping[str, Any], where: Callable[[int], str]) -> pa.Table:
    """Build and check the table. `where` turns a position into a file and row for messages."""
    count = len(columns["id"])
    if count == 0:
        raise PipelineError(f"{where(-1)} holds no questions.")
    blank = {
        f.name: pa.repeat(pa.scalar([] if f.type == TEXTS else "", f.type), count) for f in SCHEMA
    }
    table = pa.table(blank | dict(columns), SCHEMA)

    def refuse(rows: NDArray, problem: str, mend: str = "") -> None:
        if len(rows):
            others = f" ({len(rows) - 1:,} later rows too)" if len(rows) > 1 else ""
            raise PipelineError(
                f"{where(int(rows[0]))}: {problem}{others}. Mend or remove it{mend}."
            )

    def rows_where(mask: pa.ChunkedArray) -> NDArray:
        return np.flatnonzero(mask.to_numpy())

    refuse(rows_where(pc.equal(table["image"], "")), "the image is empty")
    refuse(rows_where(pc.equal(table["id"], "")), "the question's id is empty")
    # Only questions that may be empty or too long are worth tokenising here.
    questions = table["question"]
    lettered = pc.match_substring_regex(questions, r"[A-Za-z]|\pL")
    doubtful = pc.or_(pc.invert(lettered), pc.greater(pc.binary_length(questions), MAX_WORDS))
    for row in rows_where(doubtful):
        if problem := question_problem(questions[row].as_py()):
            refuse(np.array([row]), problem)
    if pc.count_distinct(table["id"]).as_py() < count:
        ids, codes = distinct(table["id"])
        # Ids may start again in each split.
        pairs = codes + len(ids) * distinct(table["split"])[1].astype(np.int64)
        _, firsts, pair_of = np.unique(pairs, return_index=True, return_inverse=True)
        if len(repeats := np.flatnonzero(firsts[pair_of] != np.arange(count))):
            row = repeats[0]
            problem = (
                f"the id {ids[codes[row]]} is repeated from {where(int(firsts[pair_of[row]]))}"
            )
            refuse(repeats, problem, "; or, if these are not the questions' ids, add --columns id=")
    return table


def distinct(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """The values in order of first appearance, and each row's position among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def flat_answers(table: pa.Table) -> tuple[pa.ChunkedArray, NDArray[np.intp]]:
    """Every reference answer, and the row that each belongs to."""
    counts = pc.list_value_length(table["answers"]).to_numpy()
    return pc.list_flatten(table["answers"]), np.repeat(np.arange(len(counts)), counts)
