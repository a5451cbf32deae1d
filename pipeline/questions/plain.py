"""Files with one row or record per question: a user's own table, and VizWiz."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.errors import PipelineError
from pipeline.questions.cells import HEADERS, NUMBERED_ANSWER, choose, read_rows
from pipeline.questions.sources import as_text, whole
from pipeline.questions.table import make_table

QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
QUOTED_LIST = re.compile(rf"\[\s*+(?:{QUOTED}\s*+,?\s*+)*+\]")


def read_plain(path: Path, id_is_image: bool = False) -> pa.Table:
    """Questions without ids are numbered from 1, passing over empty rows."""
    rows = list(read_rows(path))
    headers = {header for _, cells in rows for header in cells}
    chosen = {column: name for column in HEADERS if (name := choose(headers, column))}
    chosen = {"image": "image", "question": "question"} | chosen  # short rows may lack them
    answers_header = chosen.pop("answers", None)
    numbered = sorted(filter(NUMBERED_ANSWER.fullmatch, headers), key=lambda h: (len(h), h))
    answer_headers = numbered if numbered and answers_header != "answers" else [answers_header]
    if id_is_image:
        chosen["id"] = chosen["image"]
    columns: dict[str, list[Any]] = {column: [] for column in (*chosen, "answers")}
    for number, cells in rows:
        try:
            for column, header in chosen.items():
                columns[column].append(_text(cells.get(header), "path"))
            given = [_answers(cells.get(h), h == "answers") for h in answer_headers if h]
            columns["answers"].append([answer for part in given for answer in part if answer])
        except (TypeError, ValueError, SyntaxError) as error:
            raise PipelineError(f"{path}, row {number}: {error}.") from None
    for column in {"id", "image"} & columns.keys():
        columns[column] = list(map(whole, columns[column]))
    columns.setdefault("id", [str(number) for number in range(1, len(rows) + 1)])
    return make_table(columns, lambda at: str(path) if at < 0 else f"{path}, row {rows[at][0]}")


def _text(cell: Any, field: str) -> str:
    """The cell's text, or that of one field if the cell is an object."""
    if isinstance(cell, dict):
        cell = cell.get(field, cell)
    return "" if cell is None else as_text(cell).strip()


def _answers(cell: Any, plural: bool) -> list[str]:
    """One answer, a real list, or a list as JSON, Python or NumPy print it into a cell."""
    if isinstance(cell, str) and (text := cell.strip()).startswith("[") and text.endswith("]"):
        if QUOTED_LIST.fullmatch(text):
            items = re.findall(QUOTED, text)
            cell = [_unquote(item) for item in items]
        elif plural:
            try:
                cell = json.loads(text, parse_int=str, parse_float=str)
            except ValueError:
                raise ValueError(
                    f'cannot read the list {text[:60]}; write it as ["a", "b"]'
                ) from None
    return [_text(item, "answer") for item in (cell if isinstance(cell, list) else [cell])]


def _unquote(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
