"""The rows of a paper's table: scores by a column of the user's, and by the kind of question."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import PipelineError
from pipeline.questions.answers import answer_class
from pipeline.questions.cells import label_of, shown
from pipeline.questions.columns import found_fields, name_key
from pipeline.questions.dataset import DataSet
from pipeline.questions.rows import own_cells
from pipeline.questions.table import Split, distinct, flat_answers
from pipeline.questions.tokens import tokenize
from pipeline.scoring.accuracy import mean_score
from pipeline.scoring.intervals import accuracy_interval, paired_difference

FEW_UNITS = 30  # pictures or groups in a cell
Groups = dict[str, dict[str, NDArray]]  # for each column, for each of its values, the rows


def groups_by(data: DataSet, split: Split, columns: str | Sequence[str] | None) -> Groups:
    """The largest first. Values that differ only in letter case or spacing are one."""
    wanted = [columns] if isinstance(columns, str) else columns or ()
    names, records = own_cells(data, split.table) if wanted else ([], [])
    groups = {}
    for column in wanted:
        # Each file may spell the name in its own way.
        alike = sorted((n for n in names if name_key(n) == name_key(column)), key=column.__ne__)
        if not alike:
            raise PipelineError(f"--by {column}: there is no such column. {found_fields(names)}")
        spellings, rows = dict[str, str](), dict[str, list[int]]()
        for row, record in enumerate(records):
            value = _value(next((record[name] for name in alike if name in record), None))
            rows.setdefault(spellings.setdefault(answer_class(value), value), []).append(row)
        groups[column] = {
            v: np.array(rows[v]) for v in sorted(rows, key=lambda v: (-len(rows[v]), v))
        }
    return groups


def _value(cell: Any) -> str:
    try:
        return label_of(cell)
    except ValueError:
        return shown(cell)


def scores_by(
    groups: Groups, scores: NDArray, units: NDArray, reference: NDArray | None = None
) -> dict[str, dict[str, dict[str, Any]]]:
    """With another run's scores as the `reference`, each cell has the paired difference too."""

    def cell(rows: NDArray) -> dict[str, Any]:
        own, unit = scores[rows], np.unique(units[rows], return_inverse=True)[1]
        found = {
            "overall": mean_score(own),
            "interval": accuracy_interval(own, unit),
            "questions": len(rows),
        }
        if reference is None:
            return found
        lead = paired_difference(own, reference[rows], unit, FEW_UNITS)
        return found | {"difference": lead._asdict()}

    return {column: {v: cell(rows) for v, rows in each.items()} for column, each in groups.items()}


def by_kind(split: Split, answers: Sequence[str], units: NDArray) -> dict[str, Any]:
    """Sensitivity and specificity on yes/no questions; token recall and F1 on open ones."""
    if split.answer_map:
        answers = split.answer_map.apply(answers, split.table["choices"])
    flat, owner = flat_answers(split.table)
    texts, codes = distinct(pa.chunked_array([*flat.chunks, pa.array(answers, pa.string())]))
    references, given = codes[: len(owner)], codes[len(owner) :]
    words = [answer_class(text).rstrip(".") for text in texts]
    yes_no, is_closed = dict[str, Any](), np.zeros(len(split), bool)
    for word, figure in (("yes", "sensitivity"), ("no", "specificity")):
        says = np.array([text == word for text in words])
        rows = 2 * np.bincount(owner, says[references]) > np.bincount(owner)
        yes_no[figure], is_closed = _figure(says[given][rows], units[rows]), is_closed | rows

    kinds = pc.utf8_lower(pc.utf8_trim_whitespace(split.table["answer_type"])).to_numpy()
    is_free = pc.list_value_length(split.table["choices"]).to_numpy() == 0
    is_typed = (kinds != "") & np.isin(kinds, ("open", "closed")).any()
    is_open = np.where(is_typed, kinds == "open", is_free & ~is_closed)
    tokens = cache(lambda code: Counter(tokenize(words[code]) or [words[code]]))

    @cache
    def overlap(reference: int, answer: int) -> tuple[float, float]:
        wanted, said = tokens(reference), tokens(answer)
        shared = (wanted & said).total()
        return shared / wanted.total(), 2 * shared / (wanted.total() + said.total())

    best, asked = np.zeros((len(split), 2)), is_open[owner]
    pairs = map(overlap, references[asked].tolist(), given[owner][asked].tolist())
    np.maximum.at(best, owner[asked], np.array([*pairs]).reshape(-1, 2))
    recall, f1 = (_figure(column, units[is_open]) for column in best[is_open].T)
    return yes_no | {"token_recall": recall, "token_f1": f1}


def _figure(values: NDArray, units: NDArray) -> dict[str, Any] | None:
    if not len(values):
        return None
    values = values.astype(float)
    return {
        "value": mean_score(values),
        "interval": accuracy_interval(values, units),
        "questions": len(values),
    }


KINDS = {
    "sensitivity": "sensitivity, where the answer is yes",
    "specificity": "specificity, where the answer is no",
    "token_recall": "token recall on open questions (word overlap, not accuracy)",
    "token_f1": "token F1 on open questions (word overlap, not accuracy)",
}


def kind_rows(result: Mapping[str, Any]) -> list[tuple[str, int, float, list[float]]]:
    found = ((name, result[key]) for key, name in KINDS.items() if result.get(key))
    return [(name, one["questions"], one["value"], one["interval"]) for name, one in found]
