"""Rows of cells, with a header or without: delimited text, workbooks, and JSON's lists of lists."""

import csv
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from pipeline.errors import PipelineError, examples
from pipeline.questions.batches import Batch, Numbered, Reading, chunks
from pipeline.questions.fields import AGAIN
from pipeline.questions.sources import check_unpacked, extension, opened, opened_text
from pipeline.questions.splits import split_in

SEPARATORS = "\t|;,"
MAX_TITLE_ROWS = 50
PICTURE = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?|gif|ppm|avif)$", re.IGNORECASE)
QUESTION_MARKS = ("?", "？", "؟")

csv.field_size_limit(2**31 - 1)  # its default refuses a report or a picture in an unused column


def delimited(path: Path, reading: Reading) -> Iterator[Batch]:
    with opened_text(path) as file:
        lines = list(islice(file, MAX_TITLE_ROWS + 1))
        separator, above = _dialect(lines, reading)
        yield from grid(_rows(path, chain(lines[above:], file), separator, above), reading)


def workbook(path: Path, reading: Reading) -> Iterator[Batch]:
    """The sheet that has questions; or several, if each is named like a split."""
    sheets = _sheets(path)
    fitting = [name for name, rows in sheets.items() if _header_row(rows, reading) is not None]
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


def grid(numbered: Iterable[Numbered], reading: Reading) -> Iterator[Batch]:
    rows = (row for row in numbered if not isinstance(row[1], list) or _filled(row[1]))
    head = list(islice(rows, MAX_TITLE_ROWS + 1))
    if not (first := [cells if isinstance(cells, list) else [] for _, cells in head]):
        return
    at = _header_row(first, reading)
    if at is None and (names := _headless(first, reading)):
        header, body = None, head
    else:
        header, body = first[at or 0], head[(at or 0) + 1 :]
        names = _names(header)
    yielded = False
    for chunk in chunks((row for row in chain(body, rows) if row[1] != header), reading.batch_size):
        yielded = True
        yield _batch(chunk, names)
    if not yielded:
        yield Batch([], dict.fromkeys(names, ()))


def _batch(chunk: Sequence[Numbered], names: Sequence[str]) -> Batch:
    problems, width = {}, len(names)
    for at, (_, cells) in enumerate(chunk):
        if not isinstance(cells, list):
            problems[at] = str(cells) if isinstance(cells, ValueError) else "expected a list"
        elif len(cells) > width and _filled(cells[width:]):
            problems[at] = (
                f"{len(cells)} cells where there are {width} columns. "
                "Put double quotes around a cell that contains the separator"
            )
    rows = (cells[:width] if isinstance(cells, list) else [] for _, cells in chunk)
    columns = {column[0]: column[1:] for column in zip_longest(names, *rows, fillvalue="")}
    return Batch([number for number, _ in chunk], dict(columns), problems)


def _filled(cells: Sequence[Any]) -> bool:
    for cell in cells:  # noqa: SIM110 (runs for every row, and a generator costs thrice as much)
        if cell.strip() if isinstance(cell, str) else cell is not None:
            return True
    return False


def _texts(cells: Sequence[Any]) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def _names(header: Sequence[Any]) -> list[str]:
    texts = [str(cell) if isinstance(cell, str | int) else "" for cell in header]
    while texts and not texts[-1].strip():
        texts.pop()
    names: dict[str, None] = {}
    for position, text in enumerate(texts, 1):
        name = text.strip() or f"column {position}"
        if name in names:
            name = f"{name}{AGAIN}" if f"{name}{AGAIN}" not in names else f"column {position}"
        names[name] = None
    return list(names)


def _header_row(rows: Iterable[Sequence[Any]], reading: Reading) -> int | None:
    """Positions in --columns fit any row, so they are not what tells a header."""
    named = {role: name for role, name in reading.columns.items() if not name[:1].isdecimal()}
    by_name = Reading(named, roles=reading.roles)
    for at, cells in enumerate(islice(rows, MAX_TITLE_ROWS + 1)):
        if by_name.fits(text[:200] for text in _texts(cells)):
            return at
    return None


def _headless(rows: Sequence[Sequence[Any]], reading: Reading) -> list[str] | None:
    """Names for the columns of a file without a header, if --columns or the cells tell them."""
    names = [str(position) for position in range(1, len(rows[0]) + 1)]
    if all(reading.columns.get(role, "")[:1].isdecimal() for role in reading.roles):
        return names
    texts = list(zip_longest(*map(_texts, rows), fillvalue=""))[: len(names)]
    asked = [at for at, cells in enumerate(texts) if _are_questions(cells)]
    even = sum(len(cells) == len(names) for cells in rows) >= 0.8 * len(rows)  # prose is not
    if len(asked) != 1 or len(names) < 2 or not even:
        return None
    question = asked[0]
    others = [at for at in range(len(names)) if at != question]
    pictures = [
        at for at in others if all(map(PICTURE.search, filter(None, texts[at]))) and texts[at][0]
    ]
    if len(pictures) == 1:
        image = pictures[0]
    elif len(names) <= 3 or (question > 0 and texts[0][0] and not texts[0][0].isdecimal()):
        image = others[0] if question else others[-1]  # image, question, answer; or image last
    else:
        return None
    others.remove(image)
    names[image], names[question] = "image", "question"
    later = [at for at in others if at > question]
    if len(later) > 1:
        return None
    if later:
        names[later[0]] = "answer"
    return names


def _are_questions(cells: Sequence[str]) -> bool:
    asks = [cell.endswith(QUESTION_MARKS) for cell in cells]
    return (asks[0] or len(cells[0].split()) > 2) and 2 * sum(asks) >= len(asks)


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True), [])


def _dialect(lines: Sequence[str], reading: Reading) -> tuple[str, int]:
    """The separator, and how many lines stand above the header."""
    for above, line in enumerate(lines):
        for separator in SEPARATORS:
            if _header_row([_split_line(line, separator)], reading) is not None:
                return separator, above

    def evenness(separator: str) -> int:
        widths = [len(_split_line(line, separator)) for line in lines if line.strip()]
        return widths.count(widths[0]) if widths and widths[0] > 1 else 0

    return max(SEPARATORS, key=evenness), 0


def _rows(path: Path, lines: Iterable[str], separator: str, above: int) -> Iterator[Numbered]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number, line = above, 0
    while True:
        try:
            for cells in reader:
                number, line = number + 1, reader.line_num
                yield number, cells
            return
        except csv.Error as error:
            number, problem = number + 1, f"{error}. Close each quoted cell; double any quote in it"
            if reader.line_num > line + 1:  # an open quote has swallowed other rows
                raise PipelineError(f"{path}, row {number}: {problem}.") from None
            line = reader.line_num
            yield number, ValueError(problem)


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
    if zipfile.is_zipfile(file):
        check_unpacked(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    file.seek(0)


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
