"""Excel's and OpenDocument's workbooks."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from pipeline.errors import PipelineError, examples
from pipeline.questions.batches import Batch, Reading
from pipeline.questions.grids import grid, header_row
from pipeline.questions.sources import check_unpacked, extension, opened
from pipeline.questions.splits import split_in

MAX_CELLS = 50_000_000
FAR_CORNER = re.compile(rb'dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,9})"')


def workbook(path: Path, reading: Reading) -> Iterator[Batch]:
    """The sheet that has questions; or several, if each is named like a split."""
    sheets = _sheets(path)
    fitting = [name for name, rows in sheets.items() if header_row(rows, reading) is not None]
    splits = [name for name in fitting if split_in(name)]
    if len(fitting) > 1 and len(splits) < 2:
        raise PipelineError(
            f"{path} has questions on several sheets ({examples(fitting)}). "
            "Name the sheets train, val and test, or keep only one."
        )
    for name in splits or fitting or list(sheets)[:1]:
        for batch in grid(enumerate(sheets[name], 1), reading):
            if len(splits) > 1:
                batch.columns.setdefault("split", [split_in(name)] * len(batch.numbers))
            yield batch


def _sheets(path: Path) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with opened(path) as file:
            _check_size(path, file)
            book = CalamineWorkbook.from_filelike(file)
            merged = extension(path) != ".ods"  # of which the library cannot tell them
            sheets = {
                name: _cells(book.get_sheet_by_name(name, load_merged_cells=merged), merged)
                for name in book.sheet_names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise PipelineError(f"Cannot read {path} as a workbook: {error}.") from None
    return {name: rows for name, rows in sheets.items() if rows}


def _check_size(path: Path, file: IO[bytes]) -> None:
    """The library lays out every cell up to the furthest, and aborts if memory runs out."""
    if zipfile.is_zipfile(file):
        archive = zipfile.ZipFile(file)
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and _cell_count(archive, name) > MAX_CELLS:
                raise PipelineError(
                    f"A sheet of {path} spans more than {MAX_CELLS:,} cells, which is the limit. "
                    "Delete its stray far cells, or save it as CSV."
                )
    file.seek(0)


def _cell_count(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as sheet:
        if not (corner := FAR_CORNER.search(sheet.read(4096))):
            return 0
    columns = sum((letter - 64) * 26**at for at, letter in enumerate(reversed(corner[1])))
    return columns * int(corner[2])


def _cells(sheet: Any, merged: bool) -> list[list[Any]]:
    """A workbook holds every number as a float, and a merged cell's value in its corner alone."""
    rows = [
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merged else []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows
