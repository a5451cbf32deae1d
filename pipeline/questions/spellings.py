"""Answers that may be misspelt: those that look like one another, and those that occur once."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from pipeline.questions.answers import answer_class
from pipeline.questions.tokens import tokenize

TYPO_LETTERS = range(6, 31)  # shorter words differ by one letter on purpose: ileum, ilium
ARTICLES = ("the", "an")
# What changes the meaning, though it is no word: the sign of -5 and of A+, the point of .5.
SIGN = re.compile(r"(?<!\w)[-.](?=\d)|(?<=\w)-(?!\s*\w)|(?<=\d)[-/](?=\d)")


def tally(answers: Iterable[str] | Mapping[str, int]) -> list[tuple[str, int]]:
    """The commonest first, each class in its first spelling."""
    spellings, counts = dict[str, str](), Counter[str]()
    for answer, count in Counter(answers).items():
        counts[spellings.setdefault(answer_class(answer), answer)] += count
    return counts.most_common()


def look_alikes(counts: Iterable[tuple[str, int]]) -> list[list[tuple[str, int]]]:
    """Groups of `tally`'s answers that differ from their first in punctuation, accents, the
    order of words, a plural or one letter. It looks keys up, and never compares all pairs."""
    groups: list[list[tuple[str, int]]] = []
    by_key: dict[str, list[tuple[str, int]]] = {}
    for answer, count in counts:
        keys = _keys(answer)
        if not (group := next((by_key[key] for key in keys if key in by_key), [])):
            groups.append(group)
            by_key |= dict.fromkeys(keys, group)
        group.append((answer, count))
    return [group for group in groups if len(group) > 1]


def _keys(answer: str) -> list[str]:
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", answer))
    words = [re.sub(r"(?<=[a-z]{2}[^s])s$", "", w) for w in tokenize(bare) if w not in ARTICLES]
    signs, joined = "".join(SIGN.findall(answer)), "".join(words)
    if not joined:
        return []
    if any(map(str.isdecimal, joined)):  # 2 by 3 is not 3 by 2, nor 23
        return [signs + re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))]
    keys = [joined, " ".join(sorted(words))]
    if len(joined) in TYPO_LETTERS and joined.isascii():
        # Two spellings one slip apart share one of these. "Type A" is no slip for "type B".
        long = [at for at, size in enumerate(len(w) for w in words for _ in w) if size > 3]
        keys += [joined[:at] + joined[at + 1 :] for at in long]
    return [signs + key for key in keys]
