"""Reading the tables that commands write, with other code than the product's own readers."""

import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook


def read_rows(path):
    suffix = Path(path).suffix
    if suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if suffix == ".xlsx":
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        names, *rows = sheet.to_python()
        return [dict(zip(names, row, strict=True)) for row in rows]
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        if suffix in (".csv", ".tsv"):
            return list(csv.DictReader(file, delimiter="," if suffix == ".csv" else "\t"))
        return json.load(file) if suffix == ".json" else list(map(json.loads, file))
