"""The rows to answer, and the picture that each one means."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, examples
from pipeline.pictures.images import BadImageError
from pipeline.pictures.listing import Listing
from pipeline.pictures.sources import Reader, Source, file_stamp
from pipeline.questions.columns import find_fields, parse_columns
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.records import peek
from pipeline.questions.matching import CONTENT, ImageMatcher
from pipeline.questions.rows import Row, Rows, columns_for
from pipeline.questions.splits import split_in
from pipeline.system.console import say, silenced
from pipeline.system.files import printable
from pipeline.system.hashes import content_key

REMEMBERED_NAMES = 4096


def table_path(data: str, columns: str | None) -> Path:
    if Path(data).is_file():
        return Path(data)
    if not Path(data).exists() and not Path(data.partition("=")[2] or data).exists():
        raise PipelineError(
            f"{data} does not exist. Give --data a table of pictures and questions."
        )
    with silenced():
        paths = sorted({source.path for source in find_data(data, (), columns).sources})
    if len(paths) > 1:
        raise PipelineError(
            f"{data} has several tables: {examples(paths)}. Give --data one of them."
        )
    return paths[0]


class Table:
    """A user's own rows."""

    def __init__(
        self, path: Path, columns: str | None, remembered: Mapping[str, str], earlier: bool
    ) -> None:
        self._path, self._stamp = path, file_stamp(path)
        *tried, chosen = [parse_columns(columns)] if columns else _likely_columns(path, remembered)
        for guess in tried:
            with suppress(PipelineError):
                self._rows, chosen = Rows(path, columns_for(path, guess), earlier), guess
                break
        else:
            self._rows = Rows(path, columns_for(path, chosen), earlier)
        self.names = self._rows.names
        self._split_column = next(iter(find_fields(self.names, chosen).get("split", ())), "")
        self._split = split_in(path.stem) or split_in(path.absolute().parent.name)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        for row, _ in zip(self._rows, range(len(self)), strict=False):
            if row.image.startswith(CONTENT):  # in place of its bytes: its path, or else FILE#ROW
                cell = row.cells[column := self._rows.image_column]
                path = next(filter(None, cell if isinstance(cell, list) else [cell]), None)
                row.cells[column] = path or f"{printable(self._path.name)}#{row.number - 1}"
            yield row
        if file_stamp(self._path) != self._stamp:
            raise PipelineError(
                f"{self._path} changed while it was being answered. Repeat the command: the "
                "answers so far are kept."
            )

    def split_of(self, row: Row) -> str:
        """As in `eval`, it decides between train/1.png and test/1.png."""
        return str(row.cells.get(self._split_column) or self._split)


def _likely_columns(path: Path, remembered: Mapping[str, str]) -> list[dict[str, str]]:
    """The run's own names where the table has them; its positions only where there is no header."""
    if not remembered:
        return [{}]
    if any(name.isdecimal() for name in remembered.values()):
        return [{}, dict(remembered)]
    with suppress(PipelineError):
        has = find_fields(peek(path, remembered).columns, remembered)
        return [{role: name for role, name in remembered.items() if role in has or not name}]
    return [dict(remembered), {}]


class EveryPicture:
    """The same questions on each picture of a folder."""

    def __init__(self, listing: Listing, questions: Sequence[str]) -> None:
        self.names, self._questions = ["image", "question"], questions
        if note := listing.note():
            say(note)
        self._pictures = dict.fromkeys(listing.files, None) | dict(listing.failed)

    def __len__(self) -> int:
        return len(self._pictures) * len(self._questions)

    def __iter__(self) -> Iterator[Row]:
        for number, (name, text) in enumerate(product(self._pictures, self._questions), 1):
            yield Row(
                number, {"image": name, "question": text}, name, text, [], self._pictures[name]
            )

    def split_of(self, _: Row) -> None:
        """None: its names are exact."""


class _Entry:
    """The matcher's (content key, origin). A picture is read only if its key is asked for."""

    __slots__ = ("_key", "_origin", "_reader", "_source")

    def __init__(self, source: Source, origin: str, reader: Reader) -> None:
        self._source, self._origin, self._reader, self._key = source, origin, reader, ""

    def __getitem__(self, at: int) -> str:
        if at == 0 and not self._key:
            self._key = str(self._source)
            with suppress(BadImageError):
                self._key = content_key(self._reader.read(self._source))
        return self._origin if at else self._key


class Pictures:
    """Those under --images, numbered in the order in which they are best read."""

    def __init__(self, listing: Listing, folders: str) -> None:
        self.names, self.sources = list(listing.files), list(listing.files.values())
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._folder, reader = folders, Reader()
        origin = printable(listing.folder.resolve())
        index: Any = {name: _Entry(at, origin, reader) for name, at in listing.files.items()}
        self._matcher = ImageMatcher(index)
        self.find = lru_cache(REMEMBERED_NAMES)(self._find)

    def _find(self, reference: str, split: str | None) -> int | str:
        """The picture's number, or why there is none."""
        try:
            name = reference if split is None else self._matcher.match(reference, split)
        except PipelineError as error:
            return str(error)
        if name is not None:
            return self._numbers[name]
        if reference.startswith(CONTENT):
            return "The picture is inside the table. Give --images the table's own file."
        return f"There is no picture '{reference[:200]}' under {self._folder}."
