"""Answers that may be misspelt: those that look like one another, and those that occur once."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from pipeline.questions.answers import answer_class
from pipeline.questions.tokens import tokenize

TYPO_LETTERS = range(6, 31)  # shorter words differ by one letter on purpose: ileum, ilium
RARER = 3  # a misspelling is so many times rarer than its answer, or occurs once
LIST = re.compile(r"[,;&]| and ", re.IGNORECASE)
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
    """Groups of `tally`'s answers that differ from their first in punctuation, accents, a plural,
    the order of a list or, if they are rare, one letter. It never compares all pairs."""
    groups: list[list[tuple[str, int]]] = []
    by_key, by_slip = dict[str, list[tuple[str, int]]](), dict[str, list[tuple[str, int]]]()
    for answer, count in counts:
        keys, slips = _keys(answer)
        near = (by_slip[key] for key in slips if key in by_slip)
        found = [by_key[key] for key in keys if key in by_key]
        found += [group for group in near if count <= max(1, group[0][1] / RARER)]
        if not (group := next(iter(found), [])):
            groups.append(group)
            by_slip.update(dict.fromkeys(slips, group))
        by_key.update(dict.fromkeys(keys, group))
        group.append((answer, count))
    return [group for group in groups if len(group) > 1]


def _keys(answer: str) -> tuple[list[str], list[str]]:
    """Those that the same answer shares, and those of which a slip of one letter shares one."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", answer))
    words, signs = _words(bare), "".join(SIGN.findall(answer))
    if not (joined := "".join(words)):
        return [], []
    if any(map(str.isdecimal, joined)):  # 2 3 is not 23
        return [signs + re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))], []
    items = sorted(filter(None, ("".join(_words(item)) for item in LIST.split(bare))))
    # No one slips on the first letter, and "type A" is no slip for "type B".
    is_word = len(joined) in TYPO_LETTERS and not signs
    long = [at for at, size in enumerate(len(w) for w in words for _ in w) if at and size > 3]
    slips = [joined, *(joined[:at] + joined[at + 1 :] for at in long)] if is_word else []
    return [signs + joined, signs + ",".join(items)], slips


def _words(text: str) -> list[str]:
    return [
        re.sub(r"(?<=[a-z]{2}[^s])s$", "", word) for word in tokenize(text) if word not in ARTICLES
    ]
