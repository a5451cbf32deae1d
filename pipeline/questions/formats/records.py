"""The records of a file in any format."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.columns import OTHER_LAYOUTS, Columns
from pipeline.questions.formats.batches import Batch, Reading
from pipeline.questions.formats.delimited import delimited
from pipeline.questions.formats.files import extension, read_bytes
from pipeline.questions.formats.json_records import json_batches
from pipeline.questions.formats.nested import unfolded
from pipeline.questions.formats.parquet import parquet_batches
from pipeline.questions.formats.workbooks import workbook

JSON = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
EXTENSIONS = (*JSON, *WORKBOOKS, ".csv", ".tsv", ".txt", ".parquet")
OTHER_FORMATS = (".arrow", ".feather", ".h5", ".npy", ".npz", ".pickle", ".pkl", ".yaml", ".zip")
MARKUP_START = re.compile(rb"\s*<(\?xml|!doctype|[\w:]+( [^<>]*)?>\s*<)", re.IGNORECASE)
JSON_START = re.compile(rb'\s*(\{\s*"|\[\s*[\[{"])')


def read_batches(path: Path, reading: Reading) -> Iterator[Batch]:
    """One record for each question. Only a JSON document and a workbook are held whole."""
    if extension(path) == ".parquet":
        batches = parquet_batches(path, reading)
    elif extension(path) in WORKBOOKS:
        batches = workbook(path, reading)
    elif extension(path) in JSON or JSON_START.match(read_bytes(path, 256)):
        batches = json_batches(path, reading)
    elif extension(path) in OTHER_FORMATS or MARKUP_START.match(read_bytes(path, 256)):
        raise PipelineError(f"{path} is in a format that is not read. {OTHER_LAYOUTS}")
    else:
        batches = delimited(path, reading)
    for batch in batches:
        yield unfolded(batch, reading)


def peek(path: Path, columns: Columns, roles: tuple[str, ...] = ("image", "question")) -> Batch:
    """The first few records, to learn their fields."""
    batches: Any = read_batches(path, Reading(columns, "peek", roles, first_only=True))
    with closing(batches):
        return next(batches, Batch([], {}))
