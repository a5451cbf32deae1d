"""Multiple choice: which of its choices an answer means, be it their text, a letter or a number."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from pipeline.errors import PipelineError, examples
from pipeline.questions.answers import answer_class

TEXT, LETTERS, FROM_0, FROM_1 = READINGS = ("text", "letters", "from-0", "from-1")
# What a run of formats 1 to 3 remembers. Its tables are read as they were when it was trained.
EARLIER = "earlier"
# What people and chat models put around an answer.
WRAPPED = re.compile(
    r"(?s)(?:<answer> ?|\*)*+"
    r"(?:(?:the )?(?:correct |best |final )?(?:answer|option|choice)(?: is)?[ _:*]*)?"
    r"""(?:option |\\boxed\{|\*)*+(['"]?)(.*?)\.?\1(?: ?</answer>|[*}.。]){0,6}"""
)
KEY = re.compile(r"[(\[*]*([a-z]|[0-9]{1,3}(?:\.0+)?)[)\]*]*:?")
# 1.5, 1:30 and 1 - 2 have no label.
LABELLED = re.compile(
    r"(?s)(?i:option |choice )?[(（\[]?([A-Za-zＡ-Ｚａ-ｚ]|\d{1,2}(?![.:]\d|\s*[-–]\s*\d))"
    r"(?:\s*[.:)\]：）、．]|\s[-–]\s)\s*(\S.*)"
)
SHOWN_ROWS = 5


@lru_cache(1 << 14)
def key_of(answer: str) -> str | int | None:
    """`B`, `(b)` and `Option B.` give "b"; `2`, `2.0` and `(2)` give 2."""
    if not (found := KEY.fullmatch(_unwrapped(unicodedata.normalize("NFKC", answer)))):
        return None
    return found[1] if found[1].isalpha() else int(float(found[1]))


@lru_cache(1 << 14)
def _unwrapped(answer: str) -> str:
    """`The answer is "Red".` gives "red"."""
    found = WRAPPED.fullmatch(answer_class(answer))
    return answer_class(found[2]) if found else ""


class Choices(NamedTuple):
    """One question's. An empty column leaves a gap, so that the others keep their keys."""

    texts: Sequence[str]
    labels: Sequence[str] = ()  # where the file gives each choice one

    def unprefixed(self) -> Choices:
        """In `A: red`, `B: green`, the letters are labels, and no part of the choices."""
        if not self.texts or not LABELLED.fullmatch(self.texts[0]):
            return self
        parts = [LABELLED.fullmatch(text) for text in self.texts]
        keys = {at: p and key_of(p[1]) for at, p in enumerate(parts) if self.texts[at]}
        in_order = any(
            all(_place(key, reading) == at for at, key in keys.items()) for reading in READINGS[1:]
        )
        if len(keys) < 2 or not in_order:
            return self
        return Choices([p[2] if p else "" for p in parts], [p[1] if p else "" for p in parts])

    def meant(self, answer: str, reading: str) -> str | None:
        """The choice that the answer is under this reading, if it is one."""
        if reading == TEXT:
            return answer if self._has(answer) else self._spelt_out(answer)
        if self.labels:
            keys, key = list(map(_label, self.labels)), _label(answer)
            if key in keys:
                return self.texts[keys.index(key)] or None
            if any(isinstance(other, int) for other in keys) == isinstance(key, int):
                return None
        place = _place(key_of(answer), reading)
        return (self.texts[place] or None) if 0 <= place < len(self.texts) else None

    def _has(self, answer: str) -> bool:
        return bool(answer) and answer_class(answer) in map(answer_class, self.texts)

    def _spelt_out(self, answer: str) -> str | None:
        """`Red.`; or `B. red`, if the label and the text agree."""
        if key_of(answer) is not None or not (said := _unwrapped(answer)):
            return None
        if len(alike := {text for text in self.texts if _unwrapped(text) == said}) == 1:
            return alike.pop()
        if both := LABELLED.fullmatch(said):
            for reading in READINGS[1:]:
                choice = self.meant(both[1], reading)
                if choice and _unwrapped(choice) == _unwrapped(both[2]):
                    return choice
        return None


def _label(text: str) -> str | int:
    return answer_class(text) if (key := key_of(text)) is None else key


def _place(key: str | int | None, reading: str) -> int:
    if reading == LETTERS:
        return ord(key) - ord("a") if isinstance(key, str) else -1
    return key - (reading == FROM_1) if isinstance(key, int) else -1


def choices_in(table: pa.Table) -> list[Choices]:
    return list(map(Choices, table["offered"].to_pylist(), table["labels"].to_pylist()))


class Answered:
    """The answers and choices of one split's rows in one file."""

    def __init__(self, file: object, table: pa.Table, is_index: bool = False) -> None:
        self.file, self.is_index = file, is_index  # whether the field's name says that it has keys
        self._numbers = table["row"]
        self._rows = list(zip(table["answers"].to_pylist(), choices_in(table), strict=True))
        self.fitting = [r for r in READINGS if next(self._misfits(r), None) is None]
        given = [answer for answers, _ in self._rows for answer in answers]
        # A published test set may have one placeholder, such as ? or -1, for every answer.
        self.is_hidden = (
            len(set(given)) == 1
            and (len(given) > 1 or not given[0][0].isalnum())
            and not self.fitting
            and not any(row.meant(given[0], r) for _, row in self._rows for r in READINGS)
        )

    def under(self, reading: str) -> list[list[str]]:
        return [[row.meant(a, reading) or a for a in answers] for answers, row in self._rows]

    def misfits(self, reading: str) -> list[str]:
        return [self.shown(at) for at in self._misfits(reading)]

    def shown(self, at: int) -> str:
        answers, row = self._rows[at]
        offered = examples([f"'{text[:40]}'" for text in row.texts if text], 6)
        return f"{self.file}, row {self._numbers[at]}: '{', '.join(answers)[:60]}' beside {offered}"

    def _misfits(self, reading: str) -> Iterator[int]:
        for at, (answers, row) in enumerate(self._rows):
            if any(row.texts) and not all(row.meant(answer, reading) for answer in answers):
                yield at


def decide(parts: Sequence[Answered], asked: str | None, remembered: str | None) -> str:
    """The one reading under which every answer of a data set is one of its choices."""
    parts = [part for part in parts if not part.is_hidden]
    fitting = _common(parts, [asked] if asked else READINGS)
    if not fitting and not asked:  # a file that spells its answers out needs no keys
        parts = [part for part in parts if part.fitting != [TEXT]]
        fitting = _common(parts, READINGS)
    if not fitting:
        raise _none_fits(parts, asked)
    if remembered in fitting:
        return str(remembered)
    if len(fitting) > 1 and any(part.is_index for part in parts):
        fitting = [reading for reading in fitting if reading != TEXT]
    for part in parts if len(fitting) > 1 else ():
        for at, meanings in enumerate(zip(*map(part.under, fitting), strict=True)):
            if len({tuple(map(answer_class, meaning)) for meaning in meanings}) > 1:
                ways = zip(fitting, meanings, strict=True)
                raise PipelineError(
                    f"The answers can be read in more than one way, as in {part.shown(at)}. Add:"
                    + "".join(f"\n  --answer-keys {r:<8} if that means '{m[0]}'" for r, m in ways)
                )
    return fitting[0]


def as_earlier(part: Answered, first_number: int) -> str:
    """Releases up to 0.3.0 took, file by file, the first of these that fitted."""
    order = (TEXT, LETTERS, *((FROM_1, FROM_0) if first_number else (FROM_0, FROM_1)))
    return next((reading for reading in order if reading in part.fitting), TEXT)


def _common(parts: Sequence[Answered], readings: Iterable[str]) -> list[str]:
    return [reading for reading in readings if all(reading in part.fitting for part in parts)]


def _none_fits(parts: Sequence[Answered], asked: str | None) -> PipelineError:
    odd = {
        r: [row for p in parts for row in p.misfits(r)] for r in ([asked] if asked else READINGS)
    }
    best = min(odd, key=lambda reading: len(odd[reading]))
    how = f"With --answer-keys {best}" + ", which fits most rows" * (not asked)
    mend = "Mend those rows"
    with suppress(IndexError):
        mend = f"They all fit --answer-keys {_common(parts, READINGS)[0]}. Give that"
    return PipelineError(
        f"Every answer must be one of its question's choices. {how}, {len(odd[best]):,} are not:"
        f"{listed(odd[best])}\n{mend}; or, to do without the choices, add --columns choices= "
        "(with nothing after it)."
    )


def listed(rows: Sequence[str]) -> str:
    more = [f"and {len(rows) - SHOWN_ROWS:,} more"] * (len(rows) > SHOWN_ROWS)
    return "".join(f"\n  {row}" for row in [*rows[:SHOWN_ROWS], *more])
