"""Records whose fields are known, read role by role."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.cells import answers_of, choices_of, image_of, text_of
from pipeline.questions.choices import READINGS, Choices
from pipeline.questions.columns import Fields, name_key
from pipeline.questions.formats.batches import Batch, Reading
from pipeline.questions.formats.records import read_batches

IMAGE_MARK = re.compile(r"\s*(?:<\|?(?:image(?:[ _]?[0-9]|_pad)?|vision_(?:start|end))\|?>\s*)+")


@dataclass
class ColumnRoles:
    """A cell that cannot be read counts as empty, and its row gains an entry in `problems`."""

    path: Path
    batch: Batch
    fields: Fields
    earlier: bool = False  # as in `Reading`

    @classmethod
    def read(cls, path: Path, reading: Reading) -> ColumnRoles:
        """The whole file. Fields that can fill no role are dropped as it is read."""
        numbers: list[int] = []
        kept: dict[str, list[Any]] = {}
        names: dict[str, None] = {}
        unfolded = False
        for batch in read_batches(path, reading):
            names |= dict.fromkeys(batch.columns)
            if batch.problems and (numbers or reading.fits(names) or not names):
                cls(path, batch, {}).check()
            if not batch.unfolded and not reading.marks(names):
                break
            # A field that first appears in a later record is empty in the earlier ones.
            for name in {n for used in reading.fields(names).values() for n in used} | kept.keys():
                cells = batch.columns.get(name) or [None] * len(batch.numbers)
                if name not in kept:
                    kept[name] = [None] * len(numbers)
                kept[name] += cells
            numbers += batch.numbers
            unfolded |= batch.unfolded
        if not names:
            raise PipelineError(f"{path} holds no questions.")
        fields = reading.required(path, names)
        return cls(path, Batch(numbers, dict(kept), unfolded=unfolded), fields, reading.earlier)

    def __len__(self) -> int:
        return len(self.batch.numbers)

    def where(self, at: int) -> str:
        return str(self.path) if at < 0 else f"{self.path}, row {self.batch.numbers[at]}"

    def check(self) -> None:
        if problems := self.batch.problems:
            raise PipelineError(f"{self.where(min(problems))}: {problems[min(problems)]}.")

    def column[T](self, role: str, read: Callable[[Any], T]) -> list[T]:
        return self._field(self.fields.get(role, ("",))[0], read)

    def images(self, folder: str) -> list[str]:
        """`folder` is the one that the file's names are relative to, where that is known."""
        names = self.fields["image"][: 1 if self.earlier else None]
        columns = [self.batch.columns.get(name) or [None] * len(self) for name in names]
        cells = columns[0] if len(names) == 1 else list(map(list, zip(*columns, strict=True)))
        images = self._read(cells, image_of)
        return [f"{folder}/{i}" if _is_relative(i) else i for i in images] if folder else images

    def questions(self) -> list[str]:
        """Without the mark that tells a chat model where its picture goes."""
        texts = self.column("question", text_of)
        return [
            IMAGE_MARK.sub(" ", t).strip() if "<" in t and not self.earlier else t for t in texts
        ]

    def choices(self) -> list[list[str]]:
        return [list(filter(None, row.texts)) for row in self.offered]

    @cached_property
    def offered(self) -> list[Choices]:
        if self.earlier:
            return [Choices(row.texts) for row in self._written]
        return [row.unprefixed() for row in self._written]

    def answers(self) -> list[list[str]]:
        """As they are written. What keys mean is decided for the whole data set."""
        answers = self._given
        if "numbered" in self.fields and not self._numbered_are_choices:
            further = self._lists("numbered")
            pairs = zip(answers, further, strict=True)
            return [
                more if _among(given, more) and self._from_one else given + more
                for given, more in pairs
            ]
        return answers

    @cached_property
    def _given(self) -> list[list[str]]:
        return self._lists("answer")

    @cached_property
    def _written(self) -> list[Choices]:
        names = (
            self.fields["numbered"]
            if self._numbered_are_choices
            else self.fields.get("choices", ())
        )
        # A-OKVQA's free answers are another task than its choices.
        if not names or "directanswers" in map(name_key, self.fields.get("answer", ())):
            return [Choices(())] * len(self)
        if len(names) == 1:
            return self._field(names[0], choices_of)
        return [Choices(row) for row in zip(*(self._field(n, text_of) for n in names), strict=True)]

    @property
    def _from_one(self) -> bool:
        return name_key(self.fields["numbered"][0]) in ("answer0", "answer1")

    @cached_property
    def _numbered_are_choices(self) -> bool:
        """Choices differ from one another and hold the answer. People's answers often agree."""
        numbered = self.fields.get("numbered", ())
        if len(numbered) < 2 or "choices" in self.fields or not self._from_one:
            return False
        offered = [Choices(row).unprefixed() for row in self._lists("numbered")]
        rows = [
            (given, row)
            for given, row in zip(self._given, offered, strict=True)
            if len(set(row.texts)) == len(row.texts)
        ]
        return any(
            sum(all(row.meant(a, reading) for a in given) for given, row in rows)
            >= 0.9 * len(offered)
            for reading in READINGS
        )

    def _lists(self, role: str) -> list[list[str]]:
        parts = [
            self._field(
                name,
                (lambda c: answers_of(c, True)) if name_key(name).endswith("s") else answers_of,
            )
            for name in self.fields.get(role, ("",))
        ]
        if len(parts) == 1:
            return parts[0]
        return [[answer for part in row for answer in part] for row in zip(*parts, strict=True)]

    def _field[T](self, name: str, read: Callable[[Any], T]) -> list[T]:
        return self._read(self.batch.columns.get(name) or [None] * len(self), read, name)

    def _read[T](self, cells: Iterable[Any], read: Callable[[Any], T], name: str = "") -> list[T]:
        values = []
        for at, cell in enumerate(cells):
            try:
                values.append(read(cell))
            except ValueError as error:
                self.batch.problems.setdefault(
                    at, f"under '{name}', {error}" if name else str(error)
                )
                values.append(read(None))
        return values


def _is_relative(image: str) -> bool:
    return bool(image) and image[0] not in "/\\" and ":" not in image


def _among(answers: Iterable[str], offered: Iterable[str]) -> bool:
    return set(map(str.casefold, answers)) <= set(map(str.casefold, offered))
