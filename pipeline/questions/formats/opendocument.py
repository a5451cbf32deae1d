"""The rows of an .ods file, which holds each cell's text as it is shown.

The libraries that read it lay out every repeated cell, and a tiny file may repeat billions.
"""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from pipeline.questions.cells import Formatted
from pipeline.questions.formats.batches import Numbered

TABLE, OFFICE, TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office", "text")
)
MAX_COLUMNS, MAX_SPACES = 1 << 14, 1 << 10  # no program has more columns
Runs = list[tuple[int, Any]]  # how often each thing is repeated, and the thing


def open_sheets(archive: zipfile.ZipFile, most_rows: int | None) -> dict[str, Iterator[Numbered]]:
    """With `most_rows`, only so many of each sheet are kept."""
    sheets: dict[str, Runs] = {}
    rows: Runs = []
    with archive.open("content.xml") as content:
        for event, element in iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{TABLE}table":
                rows = sheets.setdefault(element.get(f"{TABLE}name", ""), [])
            elif event == "end" and element.tag == f"{TABLE}table-row":
                if most_rows is None or len(rows) < most_rows:
                    rows.append((_count(element, "rows-repeated"), _cells(element)))
                element.clear()
    return {name: _laid_out(rows) for name, rows in sheets.items()}


def _count(element: Element, what: str) -> int:
    return max(1, int(element.get(f"{TABLE}number-{what}", 1)))


def _cells(row: Element) -> Runs:
    """Each with the number of rows that it is merged over."""
    cells = [(_count(c, "columns-repeated"), (_value(c), _count(c, "rows-spanned"))) for c in row]
    while cells and cells[-1][1][0] == "":
        cells.pop()
    return cells


def _laid_out(rows: Runs) -> Iterator[Numbered]:
    number, spanning = 1, dict[int, tuple[int, Any]]()
    for repeats, runs in rows:
        if sum(times for times, _ in runs) > MAX_COLUMNS:
            raise ValueError(f"row {number} has more than {MAX_COLUMNS:,} cells")
        spans = [span for times, span in runs for _ in range(times)]
        cells = [value for value, _ in spans]
        spanning = {at: merged for at, merged in spanning.items() if merged[0] > number}
        for at, (_, value) in spanning.items() if cells else ():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = value
        spanning |= {at: (number + n, value) for at, (value, n) in enumerate(spans) if n > 1}
        if cells:
            yield number + repeats - 1, [""] * len(cells)  # so that the limit is met at once
            yield from ((at, cells) for at in islice(count(number), repeats))
        number += repeats


def _value(cell: Element) -> Any:
    text = "\n".join(map(_text, cell.findall(f"{TEXT}p")))
    kind = cell.get(f"{OFFICE}value-type", "string")
    if "error" in cell.attrib.values():
        return ""
    if kind == "string":
        return text or cell.get(f"{OFFICE}string-value", "")
    value: Any = text
    with suppress(ValueError, KeyError):
        if kind == "boolean":
            value = cell.attrib[f"{OFFICE}boolean-value"].lower() == "true"
        elif kind == "date":
            value = datetime.datetime.fromisoformat(cell.attrib[f"{OFFICE}date-value"])
            value = value.date() if value.time() == datetime.time() else value
        else:
            value = float(cell.attrib[f"{OFFICE}value"])
            value = int(value) if value.is_integer() else value
    return value if text in ("", str(value)) else Formatted(value, text)


def _text(element: Element) -> str:
    parts = [element.text or ""]
    for inner in element:
        if inner.tag == f"{TEXT}s":
            parts.append(" " * min(MAX_SPACES, int(inner.get(f"{TEXT}c", 1))))
        else:
            parts.append(
                {f"{TEXT}tab": "\t", f"{TEXT}line-break": "\n"}.get(inner.tag) or _text(inner)
            )
        parts.append(inner.tail or "")
    return "".join(parts)
