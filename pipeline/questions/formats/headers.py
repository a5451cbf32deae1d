"""Rows of cells, with a header or without: delimited text, a sheet, JSON's lists of lists."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile, zip_longest
from typing import Any

from pipeline.questions.cells import shown
from pipeline.questions.columns import AGAIN
from pipeline.questions.formats.batches import Batch, Numbered, Reading, chunks

MAX_TITLE_ROWS = 50
PICTURE = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?|gif|ppm|avif|heic|dcm)$", re.IGNORECASE)
QUESTION_MARKS = ("?", "？", "؟")


def row_batches(numbered: Iterable[Numbered], reading: Reading) -> Iterator[Batch]:
    rows = (row for row in numbered if not isinstance(row[1], list) or _filled(row[1]))
    head = list(islice(rows, MAX_TITLE_ROWS + 1))
    if not (first := [cells if isinstance(cells, list) else [] for _, cells in head]):
        return
    at = header_row(first, reading)
    titles = len(list(takewhile(lambda cells: cells and not _filled(cells[1:]), first[:-1])))
    if at is None and (names := _without_header(first[titles:], reading)):
        header, body = None, head[titles:]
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


def header_row(rows: Iterable[Sequence[Any]], reading: Reading) -> int | None:
    """Positions in --columns fit any row, so they are not what tells a header."""
    named = {role: name for role, name in reading.columns.items() if not name[:1].isdecimal()}
    by_name = Reading(named, roles=reading.roles)
    for at, cells in enumerate(islice(rows, MAX_TITLE_ROWS + 1)):
        if by_name.fits(text[:200] for text in _texts(cells)):
            return at
    return None


def _without_header(rows: Sequence[Sequence[Any]], reading: Reading) -> list[str] | None:
    """Names for the columns of a file without a header, if --columns or the cells tell them."""
    width = max(at for cells in rows for at, cell in enumerate([0, *cells]) if cell != "")
    names = [str(position) for position in range(1, min(width, len(rows[0])) + 1)]
    if all(reading.columns.get(role, "")[:1].isdecimal() for role in reading.roles):
        return names
    texts = list(zip_longest(*map(_texts, rows), fillvalue=""))[: len(names)]
    asked = [at for at, cells in enumerate(texts) if _are_questions(cells)]
    even = sum(len(cells) == len(rows[0]) for cells in rows) >= 0.8 * len(rows)  # prose is not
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
    ids = [_are_ids(cells) for cells in zip_longest(*rows, fillvalue="")]
    later = [at for at in others if at > question]
    if len(later) > 1 or (others and not later and not ids[others[-1]]):
        return None  # any of them could be the answer
    if others and image not in pictures and ids[others[-1]] and not ids[image]:
        return None  # the two may stand the other way round
    if later:
        names[later[0]] = "answer"
    return names


def _are_ids(cells: Sequence[Any]) -> bool:
    texts = [shown(cell) for cell in cells if cell not in ("", None)]
    return bool(texts) and all(" " not in t and any(map(str.isdecimal, t)) for t in texts)


def _are_questions(cells: Sequence[str]) -> bool:
    asks = [cell.endswith(QUESTION_MARKS) for cell in cells]
    return (asks[0] or len(cells[0].split()) > 2) and 2 * sum(asks) >= len(asks)
