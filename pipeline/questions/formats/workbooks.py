"""Excel's and OpenDocument's workbooks, a row at a time, with cells as the sheet shows them."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from pipeline.errors import PipelineError, examples
from pipeline.questions.cells import Formatted
from pipeline.questions.formats.batches import Batch, Numbered, Reading
from pipeline.questions.formats.files import check_unpacked, opened
from pipeline.questions.formats.headers import MAX_TITLE_ROWS, header_row, row_batches
from pipeline.questions.formats.number_formats import SIGNIFICANT_DIGITS, shown_as
from pipeline.questions.formats.opendocument import open_sheets
from pipeline.questions.splits import split_in

MAX_CELLS = 50_000_000
MAX_ROWS = 1 << 24  # of any spreadsheet program
PEEKED_ROWS = 256
MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}[0-9]{1,8}:[A-Z]{1,3}[0-9]{1,8})"')
# Excel shows these two in the order of its user's country, which the file does not record.
SHORT_DATES = {"mm-dd-yy": "m/d/yyyy", "m/d/yy h:mm": "m/d/yyyy h:mm"}

Sheets = dict[str, Iterator[Numbered]]  # by name
Merged = Iterable[tuple[int, int, int]]  # a merged cell's column from 0, and its first and last row


def workbook(path: Path, reading: Reading) -> Iterator[Batch]:
    """The sheet that has questions; or several, if each is named like a split."""
    with opened(path) as file:
        try:
            sheets = _sheets(path, file, PEEKED_ROWS if reading.first_only else None)
            yield from _batches(path, sheets, reading)
        except PipelineError, MemoryError:
            raise
        except Exception as error:  # on a damaged file, the libraries raise all kinds
            raise PipelineError(
                f"Cannot read {path} as a workbook: {str(error)[:200]}. Save it again, or as CSV."
            ) from None


def unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        return path.stat().st_size


def _batches(path: Path, sheets: Sheets, reading: Reading) -> Iterator[Batch]:
    filled: dict[str, Iterable[Numbered]] = {}
    fitting = []
    for name, sheet in sheets.items():
        rows = _limited(path, sheet, reading.earlier)
        if head := list(islice(rows, MAX_TITLE_ROWS + 1)):
            filled[name] = chain(head, rows)
            fitting += [name] * (header_row((cells for _, cells in head), reading) is not None)
    splits = [name for name in fitting if split_in(name)]
    if len(fitting) > 1 and len(splits) < 2:
        raise PipelineError(
            f"{path} has questions on several sheets ({examples(fitting)}). "
            "Name the sheets train, val and test, or keep only one."
        )
    for name in splits or fitting or list(filled)[:1]:
        for batch in row_batches(filled[name], reading):
            if len(splits) > 1:
                batch.columns.setdefault("split", [split_in(name)] * len(batch.numbers))
            yield batch


def _limited(path: Path, rows: Iterable[Numbered], stored: bool) -> Iterator[Numbered]:
    """The rows that hold something. A few bytes can stand for millions of cells."""
    widest = 0
    for number, cells in rows:
        if (widest := max(widest, len(cells), 1)) * number > MAX_CELLS or number > MAX_ROWS:
            raise PipelineError(
                f"A sheet of {path} spans more than {MAX_CELLS:,} cells, which is the limit. "
                "Delete its stray far cells, or save it as CSV."
            )
        if any(cell != "" for cell in cells):
            yield number, [getattr(cell, "value", cell) for cell in cells] if stored else cells


def _sheets(path: Path, file: IO[bytes], most_rows: int | None) -> Sheets:
    """By the file's content: programs save one kind under another's extension."""
    check_unpacked(path, unpacked_size(path))
    is_zip = zipfile.is_zipfile(file)
    file.seek(0)
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if not is_zip:
        return _old_excel(file)
    archive = zipfile.ZipFile(file)
    if "content.xml" in archive.namelist():
        return open_sheets(archive, most_rows)
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of features that it would not write back
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    return {sheet.title: _excel_rows(sheet, most_rows) for sheet in book.worksheets}


def _excel_rows(sheet: Any, most_rows: int | None) -> Iterator[Numbered]:
    def value(cell: Any) -> Any:
        if cell.value is None or cell.data_type == "e":
            return ""
        if isinstance(cell.value, str):
            return unescape(cell.value) if "_x" in cell.value else cell.value
        return _cell(cell.value, cell.number_format)

    def rows() -> Iterator[Numbered]:
        found = iter(sheet.rows)
        for first in range(1, most_rows or MAX_ROWS + 2, 64):
            with warnings.catch_warnings(action="ignore"):
                some = list(islice(found, 64))
            for number, row in enumerate(some, first):
                yield number, list(map(value, row))
            if not some:
                return

    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # what a file states is often wrong, and would pad every row
    yield from _unmerged(rows(), () if most_rows else _excel_merged(sheet))


def _excel_merged(sheet: Any) -> Merged:
    """openpyxl tells them only of a sheet that it holds whole."""
    from openpyxl.utils import range_boundaries

    ranges, tail = set[bytes](), b""
    with sheet._get_source() as source:
        while part := source.read(1 << 20):
            ranges.update(MERGED.findall(tail + part))
            tail = part[-64:]
    bounds = (range_boundaries(found.decode()) for found in ranges)
    return [(left - 1, top, bottom) for left, top, _, bottom in bounds]


def _old_excel(file: IO[bytes]) -> Sheets:
    import xlrd
    from openpyxl.styles.numbers import BUILTIN_FORMATS
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    options = {"formatting_info": True, "on_demand": True, "ragged_rows": True}
    book = xlrd.open_workbook(file_contents=file.read(), logfile=io.StringIO(), **options)

    def value(cell: Any) -> Any:
        if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            key, stored = book.xf_list[cell.xf_index].format_key, cell.value
            if cell.ctype == xlrd.XL_CELL_DATE:
                stored = from_excel(stored, MAC_EPOCH if book.datemode else WINDOWS_EPOCH)
            return _cell(stored, BUILTIN_FORMATS.get(key) or book.format_map[key].format_str or "")
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return _cell(bool(cell.value), "")
        return cell.value if cell.ctype == xlrd.XL_CELL_TEXT else ""

    def rows(name: str) -> Iterator[Numbered]:
        sheet = book.sheet_by_name(name)
        merged = [(left, top + 1, bottom) for top, bottom, left, _ in sheet.merged_cells]
        yield from _unmerged(enumerate((list(map(value, r)) for r in sheet.get_rows()), 1), merged)

    return {name: rows(name) for name in book.sheet_names()}


def _unmerged(rows: Iterable[Numbered], merged: Merged) -> Iterator[Numbered]:
    """A merged cell holds its value in its corner alone, and means it for each of its rows."""
    starting: dict[int, list[tuple[int, int]]] = {}
    for column, first, last in merged:
        starting.setdefault(first, []).append((column, last))
    spanning: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        for column, (last, cell) in list(spanning.items()):
            if number > last:
                del spanning[column]
            elif cells:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = cell
        for column, last in starting.get(number, ()):
            if column < len(cells):
                spanning[column] = last, cells[column]
        yield number, cells


def _cell(value: Any, code: str) -> Any:
    if isinstance(value, bool):
        return Formatted(value, str(value).upper())
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int | float) and code.lower() in ("general", "", "@"):
        exact = isinstance(value, int) or float(f"{value:.{SIGNIFICANT_DIGITS}g}") == value
        return value if exact else Formatted(value, shown_as(value, "General"))
    text = shown_as(value, SHORT_DATES.get(code, code))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return value if text == str(value) and type(value) is int else Formatted(value, text, code)
