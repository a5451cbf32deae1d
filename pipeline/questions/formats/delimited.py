"""Text with a separator between its cells."""

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.questions.formats.batches import Batch, Numbered, Reading
from pipeline.questions.formats.files import opened_text
from pipeline.questions.formats.headers import MAX_TITLE_ROWS, header_row, row_batches

SEPARATORS = "\t|;,"
SELDOM_QUOTED = "\t|"  # text holds these so rarely that scripts join cells with them, unquoted
LONGEST_HEADER = 1 << 15

csv.field_size_limit(2**31 - 1)  # its default refuses a report or a picture in an unused column


def delimited(path: Path, reading: Reading) -> Iterator[Batch]:
    with opened_text(path) as file:
        lines = list(islice(file, MAX_TITLE_ROWS + 1))
        separator, above = _dialect(lines, reading)
        gaps = len(_split_line(lines[above], separator)) - 1 if lines else 0
        rows = _rows(path, chain(lines[above:], file), separator, above, gaps)
        yield from row_batches(rows, reading)


def _split_line(line: str, separator: str) -> list[str]:
    start = line[:LONGEST_HEADER].rstrip("\r\n")
    return next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])


def _dialect(lines: Sequence[str], reading: Reading) -> tuple[str, int]:
    """The separator, and how many lines stand above the header, or else above the first row."""
    for above, line in enumerate(lines):
        for separator in SEPARATORS:
            if header_row([_split_line(line, separator)], reading) is not None:
                return separator, above
    widths = {s: [len(_split_line(line, s)) for line in lines] for s in SEPARATORS}

    def evenness(separator: str) -> int:
        return max(Counter(width for width in widths[separator] if width > 1).values(), default=0)

    separator = max(SEPARATORS, key=evenness)
    rows = (at for at, n in enumerate(widths[separator]) if n > 1 and lines[at][:4] != "sep=")
    return separator, next(rows, 0)


def _rows(
    path: Path, lines: Iterable[str], separator: str, above: int, gaps: int
) -> Iterator[Numbered]:
    """Where quotes cannot be those of CSV, as in `a|b|"fish scale" glaze`, they are text.

    `gaps` is the number of separators in a row.
    """
    rest, again, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(rest, ""):
            taken.append(line)
            yield line

    def is_whole_row(line: str) -> bool:
        return line.count(separator) == gaps > 0

    number = above
    while True:
        problem = ""
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, skipinitialspace=True, strict=True
            ):
                # One stray quote may be closed by another, rows later.
                if len(taken) > 1 and separator in SELDOM_QUOTED and all(map(is_whole_row, taken)):
                    break
                number += 1
                yield number, cells
                taken.clear()
            else:
                return
        except csv.Error as error:
            problem = f"{error}. Close each quoted cell; double any quote in it"
        number, (line, *swallowed) = number + 1, taken
        if swallowed and not (separator in SELDOM_QUOTED and is_whole_row(line)):
            raise PipelineError(f"{path}, row {number}: {problem}.")
        again.extendleft(reversed(swallowed))
        taken.clear()
        as_written = [_unquoted(cell) for cell in line.rstrip("\r\n").split(separator)]
        yield number, as_written if is_whole_row(line) else ValueError(problem)


def _unquoted(cell: str) -> str:
    text = cell.strip()
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else text
