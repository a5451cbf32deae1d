"""The user's rows with our answers, in each format, a row at a time. Users' text stays text."""

import codecs
import csv
import datetime
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from pipeline.errors import PipelineError
from pipeline.scoring.results import spreadsheet_text
from pipeline.system.console import say

SHEET_ROWS, SHEET_COLUMNS, SHEET_CHARACTERS = 1_048_576, 16_384, 32_767
SHEET_DIGITS = 15
OTHER_FORMAT = "End the file's name in .csv, .jsonl or .parquet."

_json = msgspec.json.Encoder(enc_hook=str).encode


class Content(NamedTuple):
    names: Sequence[str]  # the user's, and from `prediction` on, ours
    records: Callable[[], Iterator[list[Any]]]  # each call starts again
    source: Path | None


def _encodable(cell: Any) -> Any:
    """No format holds half a character, which JSON lets in. It is written as its escape."""
    if isinstance(cell, str):
        return cell if cell.isascii() else cell.encode(errors="backslashreplace").decode()
    if isinstance(cell, dict):
        return {_encodable(key): _encodable(value) for key, value in cell.items()}
    return [*map(_encodable, cell)] if isinstance(cell, list) else cell


def text(cell: Any) -> str:
    """A list or an object is written as JSON, which the readers of questions take back."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bytes):
        return _json(cell)[1:-1].decode()  # base64
    return _json(cell).decode() if isinstance(cell, list | tuple | dict | bool) else str(cell)


def output_names(own: Sequence[str], added: Sequence[str]) -> list[str]:
    """Other commands find our columns by name, so a namesake of the user's gives way."""
    names, taken = [], {name.casefold() for name in own}
    for name in own:
        new = name
        if name.casefold() in added:
            while new.casefold() in taken:
                new = f"input_{new}"
            taken.add(new.casefold())
            say(f"The table's own column '{name}' is kept as '{new}'.")
        names.append(new)
    return [*names, *added]


def check_name(output: Path, option: str = "--output") -> None:
    if output.suffix.lower() not in WRITERS:
        raise PipelineError(
            f"Cannot tell the format of {output.name}. End {option} in {', '.join(WRITERS)}."
        )


def check_size(output: Path, rows: int, names: Sequence[str]) -> None:
    if output.suffix.lower() == ".xlsx" and (rows >= SHEET_ROWS or len(names) > SHEET_COLUMNS):
        raise PipelineError(
            f"A workbook holds {SHEET_ROWS - 1:,} rows of {SHEET_COLUMNS:,} columns, and the "
            f"answers take {rows:,} of {len(names):,}. {OTHER_FORMAT}"
        )
    check_cells(output, 1, names)


def check_cells(output: Path, row: int, cells: Iterable[Any]) -> None:
    lengths = (len(text(_encodable(cell))) for cell in cells)
    if output.suffix.lower() == ".xlsx" and any(length > SHEET_CHARACTERS for length in lengths):
        raise PipelineError(
            f"Row {row:,} has a cell of more than {SHEET_CHARACTERS:,} characters, which a "
            f"workbook would cut short. {OTHER_FORMAT}"
        )


def write(scratch: Path, output: Path, content: Content) -> None:
    with scratch.open("wb") as file:
        write_to(file, output.suffix.lower(), content)


def write_to(file: BinaryIO, suffix: str, content: Content) -> None:
    names, records, source = content
    WRITERS[suffix](file, Content(_encodable([*names]), lambda: map(_encodable, records()), source))


def _delimited(file: BinaryIO, content: Content, delimiter: str) -> None:
    """Excel misreads UTF-8 that has no byte order mark, and some scripts trip over one. So there
    is one only where the text needs it."""
    is_ascii = True
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as body:
        writer = csv.writer(body, delimiter=delimiter)
        for record in chain([content.names], content.records()):
            cells = [text(c) if _is_number(c) else spreadsheet_text(text(c)) for c in record]
            is_ascii = is_ascii and all(map(str.isascii, cells))
            writer.writerow(cells)
        body.seek(0)
        file.write(b"" if is_ascii else codecs.BOM_UTF8)
        shutil.copyfileobj(body.buffer, file)  # type: ignore[type-var,misc]


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float)


def _objects(content: Content) -> Iterator[bytes]:
    return (_json(dict(zip(content.names, record, strict=True))) for record in content.records())


def _json_lines(file: BinaryIO, content: Content) -> None:
    file.writelines(line + b"\n" for line in _objects(content))


def _json_list(file: BinaryIO, content: Content) -> None:
    file.writelines((b",\n" if at else b"[\n") + line for at, line in enumerate(_objects(content)))
    file.write(b"\n]\n")


def _parquet(file: BinaryIO, content: Content) -> None:
    from pipeline.scoring.parquet import write_parquet

    write_parquet(file, content)


def _workbook(file: BinaryIO, content: Content) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        book = Workbook(file, {"constant_memory": True, "use_zip64": True, "tmpdir": scratch})
        sheet, bold = book.add_worksheet("predictions"), book.add_format({"bold": True})
        shapes = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
        dates = {kind: book.add_format({"num_format": shape}) for kind, shape in shapes.items()}
        sheet.freeze_panes(1, 0)
        sheet.set_row(0, None, bold)
        sheet.set_column(0, len(content.names) - 1, 20)
        for row, record in enumerate(chain([content.names], content.records())):
            for column, cell in enumerate(record):
                _put(sheet, row, column, cell, dates)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError, such as a full disk's


def _put(sheet: Any, row: int, column: int, cell: Any, dates: dict[Any, Any]) -> None:
    """What a workbook would round or shift is written as text."""
    if isinstance(cell, bool):
        sheet.write_boolean(row, column, cell)
    elif _is_number(cell) and abs(cell) < 10**SHEET_DIGITS:
        sheet.write_number(row, column, cell)
    elif type(cell) in dates and cell.year > 1900 and getattr(cell, "tzinfo", None) is None:
        sheet.write_datetime(row, column, cell, dates[type(cell)])
    elif (words := text(cell)).startswith("<r>") and words.endswith("</r>"):
        sheet.write_rich_string(row, column, *words[:2], words[2:])  # whole, it would pass for XML
    elif words:
        sheet.write_string(row, column, words)


WRITERS: dict[str, Callable[[BinaryIO, Content], None]] = {
    ".csv": partial(_delimited, delimiter=","),
    ".tsv": partial(_delimited, delimiter="\t"),
    ".jsonl": _json_lines,
    ".json": _json_list,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
