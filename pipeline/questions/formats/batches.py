"""Records, a few at a time and column by column, before their fields' meaning is known."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from pipeline.questions.columns import (
    EARLIER_CHOICE,
    Columns,
    Fields,
    find_fields,
    name_key,
    require_fields,
)

Numbered = tuple[int, Any]  # a record and its row in the file. A ValueError stands for a bad one


@dataclass(frozen=True)
class Reading:
    """What is asked of a file."""

    columns: Columns
    # The fields' names, without reading pictures; the fields that we use; or every field, as it is.
    extent: Literal["peek", "used", "all"] = "used"
    roles: tuple[str, ...] = ("image", "question")  # the last marks the records among other things
    earlier: bool = False  # whether cells mean what they did to a run of formats 1 to 3
    first_only: bool = False  # whether a reader may stop after the first batch
    _found: dict[tuple[str, ...], Fields] = field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        return 50 if self.first_only else 1024

    def fields(self, names: Iterable[str]) -> Fields:
        if (key := tuple(names)) not in self._found:
            self._found[key] = find_fields(key, self.columns)
        return self._found[key]

    def required(self, path: Path, names: Iterable[str]) -> Fields:
        fields = require_fields(path, list(names), self.columns, self.roles)
        if self.earlier and "choices" not in self.columns:
            known = tuple(
                n for n in fields.pop("choices", ()) if EARLIER_CHOICE.fullmatch(name_key(n))
            )
            if known and list(map(name_key, known)) != ["a", "b"]:
                fields["choices"] = known
        return fields

    def marks(self, names: Iterable[str]) -> bool:
        return self.roles[-1] in self.fields(names)

    def fits(self, names: Iterable[str]) -> bool:
        return self.fields(names).keys() >= set(self.roles)


@dataclass(frozen=True)
class Batch:
    numbers: Sequence[int]
    columns: dict[str, Sequence[Any]]
    problems: dict[int, str] = field(default_factory=dict)  # by position in the batch
    unfolded: bool = False  # whether a record of the file became several

    @classmethod
    def of(cls, records: Sequence[Numbered], unfolded: bool = False) -> Batch:
        problems = {
            at: str(record) if isinstance(record, ValueError) else "expected named fields"
            for at, (_, record) in enumerate(records)
            if not isinstance(record, dict)
        }
        rows: list[dict[str, Any]] = [
            {} if at in problems else record for at, (_, record) in enumerate(records)
        ]
        names = dict.fromkeys(chain.from_iterable(rows))
        columns: dict[str, Sequence[Any]] = {n: [row.get(n) for row in rows] for n in names}
        return cls([number for number, _ in records], columns, problems, unfolded)

    def record(self, at: int) -> dict[str, Any]:
        return {name: cells[at] for name, cells in self.columns.items()}


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk
