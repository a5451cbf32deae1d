"""Which choices a results file means, where it gives letters or numbers for them."""

from collections.abc import Sequence

from pipeline.errors import PipelineError
from pipeline.questions.choices import (
    FROM_0,
    FROM_1,
    LETTERS,
    TEXT,
    Choices,
    choices_in,
    key_of,
    listed,
)
from pipeline.questions.table import Split, has_choices
from pipeline.system.console import say

COUNTS = (FROM_0, FROM_1)


def choices_meant(answers: list[str], split: Split, source: str) -> list[str]:
    """A file is read one way, as text or as keys: the way that gives more of its rows a choice.

    A row that this leaves without one may be of the other kind. Failing that, it is just wrong.
    """
    if not has_choices(split.table):
        return answers
    pairs = zip(map(str.strip, answers), choices_in(split.table), strict=True)
    rows = {
        at: (answer, row) for at, (answer, row) in enumerate(pairs) if answer and any(row.texts)
    }
    ids = split.table["id"]
    meant = {
        reading: {at: c for at, (answer, row) in rows.items() if (c := row.meant(answer, reading))}
        for reading in (TEXT, LETTERS, *COUNTS)
    }

    def shown(some: Sequence[int]) -> str:
        return listed([f"question {ids[at]}: '{answers[at][:60]}'" for at in some])

    readings = [TEXT, LETTERS, *([split.answer_keys] if split.answer_keys in COUNTS else [])]
    whole = [count for count in COUNTS if len(meant[count]) == len(rows)]
    if whole and all(len(meant[reading]) < len(rows) for reading in readings):
        if len(meant[TEXT]) * 2 >= len(rows):
            pass  # they are counts, some of which are not on offer
        elif split.answer_keys in COUNTS:
            raise PipelineError(
                f"The questions' choices are numbered {split.answer_keys}, and {source} has "
                f"numbers that are not:{shown(sorted(rows.keys() - meant[readings[-1]].keys()))}\n"
                "Number its answers as the questions do, or give the choices' letters or text."
            )
        elif meant[whole[0]] != meant[whole[-1]]:
            raise PipelineError(
                f"{source} numbers the choices, and nothing tells whether from 0 or from 1. "
                "Give their letters or their text instead."
            )
        else:
            readings.append(whole[0])
    first = max(readings, key=lambda reading: len(meant[reading]))
    own = meant.get(split.answer_keys or TEXT, meant[TEXT])
    if first == TEXT and len(own) == len(meant[TEXT]) == len(rows) and own != meant[TEXT]:
        say(
            f"Each answer of {source} is the text of a choice, and is scored as that. If they "
            "are keys, write them in brackets, as (B) or (2)."
        )
    chosen = dict(meant[first])
    for reading in readings:
        for at, choice in meant[reading].items():
            if at not in chosen and (reading == TEXT or not _could_be_text(*rows[at])):
                chosen[at] = choice
    if odd := sorted(rows.keys() - chosen.keys()):
        say(f"{source}: {len(odd):,} answers are none of their choices, and score 0:{shown(odd)}")
    return [chosen.get(at, answer) for at, answer in enumerate(answers)]


def _could_be_text(answer: str, row: Choices) -> bool:
    """Beside the choices 5, 6 and 7, the answer 2 is a wrong count, and no key."""
    return any(type(key_of(text)) is type(key_of(answer)) for text in row.texts)
