"""The one table that every kind of question file becomes, and the checks on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from pipeline.errors import PipelineError
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.tokens import MAX_CHARACTERS, MAX_WORDS, question_problem, tokenize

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
        ("offered", TEXTS),  # these two are those of `Choices`, by which keys are read
        ("labels", TEXTS),
        ("alternatives", pa.bool_()),  # whether the answers are accepted spellings, and not votes
        ("image_name", pa.string()),  # of a picture inside Parquet, as `predict` gives it
        ("row", pa.int64()),  # in its file
        ("file", pa.int64()),  # its place among the data set's files
        ("record", pa.int64()),  # its place among that file's questions
        ("written", TEXTS),  # the answers before an answer map, where there is one
    ]
)
BLANKS = {TEXTS: [], pa.string(): "", pa.bool_(): False, pa.int64(): 0}
BLANK, NO_PICTURE, TOO_LONG = "blank", "no_picture", "too_long"
# Why questions are omitted from a split, under the keys that --json gives their counts.
CAUSES = {
    BLANK: "have no answer",
    NO_PICTURE: "have no picture",
    TOO_LONG: f"are longer than {MAX_WORDS} words or {MAX_CHARACTERS:,} characters",
}
FEWEST_VOTES = 4  # with fewer references, leaving one out cannot reach 100


@dataclass(frozen=True)
class Split:
    name: str
    kind: str  # vqa, vizwiz, gqa or table: decides the results file's form and the usual rule
    table: pa.Table
    numbered: bool = False  # whether the ids are only row numbers
    omitted: Mapping[str, pa.Table] = field(default_factory=dict)  # rows, by their key in CAUSES
    answer_keys: str | None = None  # its data set's
    columns: Mapping[str, str] = field(default_factory=dict)  # with `folder`, how its file was read
    folder: str = ""
    answer_map: AnswerMap | None = None
    homes: Sequence[str] = ()  # its data set's

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def answered(self) -> bool:
        return len(self) > 0 and bool(self.table["answers"][0].as_py())

    @property
    def omissions(self) -> dict[str, int]:
        return {cause: len(self.omitted.get(cause, ())) for cause in CAUSES}

    def including(self, cause: str) -> Split:
        """With the rows that were omitted for this cause, at its end."""
        others = {key: rows for key, rows in self.omitted.items() if key != cause}
        table = pa.concat_tables([self.table, self.omitted[cause]])
        return replace(self, table=table, omitted=others)

    def merged(self, answer_map: AnswerMap) -> Split:
        answers, owner = flat_answers(self.table)
        offsets = np.searchsorted(owner, np.arange(len(self) + 1)).astype(np.int32)
        meant = answer_map.apply(answers.to_pylist(), self.table["choices"].take(owner))
        table = with_column(self.table, "written", self.table["answers"])
        table = with_column(
            table, "answers", pa.ListArray.from_arrays(offsets, pa.array(meant, pa.string()))
        )
        return replace(self, table=table, answer_map=answer_map)

    def as_written(self) -> Split:
        """Without its answer map."""
        if self.answer_map is None:
            return self
        table = with_column(self.table, "answers", self.table["written"])
        return replace(self, table=table, answer_map=None)

    def filter(self, mask: ArrayLike, name: str | None = None) -> Split:
        return replace(self, name=name or self.name, table=self.table.filter(np.asarray(mask)))


def make_table(columns: Mapping[str, Any], where: Callable[[int], str]) -> pa.Table:
    """Build and check the table. `where` turns a position into a file and row for messages."""
    count = len(columns["id"])
    if count == 0:
        raise PipelineError(f"{where(-1)} holds no questions.")
    blank = {f.name: pa.repeat(pa.scalar(BLANKS[f.type], f.type), count) for f in SCHEMA}
    table = pa.table(blank | dict(columns), SCHEMA)

    def refuse(rows: NDArray, problem: str, mend: str = "") -> None:
        if len(rows):
            others = f" ({len(rows) - 1:,} later rows too)" if len(rows) > 1 else ""
            raise PipelineError(
                f"{where(int(rows[0]))}: {problem}{others}. Mend or remove it{mend}."
            )

    def rows_where(mask: pa.ChunkedArray) -> NDArray:
        return np.flatnonzero(mask.to_numpy())

    refuse(rows_where(pc.equal(table["id"], "")), "the question's id is empty")
    questions = table["question"]
    for row in rows_where(pc.invert(pc.match_substring_regex(questions, r"[A-Za-z]|\pL"))):
        if not tokenize(text := questions[row].as_py()):
            refuse(np.array([row]), str(question_problem(text)))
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


def too_long(table: pa.Table) -> NDArray[np.bool_]:
    questions, found = table["question"], np.zeros(len(table), bool)
    for row in np.flatnonzero(pc.binary_length(questions).to_numpy() > MAX_WORDS):
        found[row] = bool(question_problem(questions[row].as_py()))
    return found


def with_column(table: pa.Table, name: str, cells: Any) -> pa.Table:
    column = SCHEMA.field(name)
    cells = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, column.type)
    return table.set_column(SCHEMA.get_field_index(name), column, cells)


def has_choices(table: pa.Table) -> bool:
    return bool(pc.max(pc.list_value_length(table["choices"])).as_py())


def has_votes(table: pa.Table) -> bool | None:
    """Whether references repeat, as votes do. None if no question has enough of them to tell.

    They must repeat to the letter: accepted spellings often differ in case alone.
    """
    many = table["answers"].filter(
        pc.list_value_length(table["answers"]).to_numpy() >= FEWEST_VOTES
    )
    given = (answers.as_py() for answers in many)
    return any(len(set(answers)) < len(answers) for answers in given) if len(many) else None


def distinct(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """The values in order of first appearance, and each row's position among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def flat_answers(table: pa.Table) -> tuple[pa.ChunkedArray, NDArray[np.intp]]:
    """Every reference answer, and the row that each belongs to."""
    counts = pc.list_value_length(table["answers"]).to_numpy()
    return pc.list_flatten(table["answers"]), np.repeat(np.arange(len(counts)), counts)
