"""Splitting a question into words, in any script."""

import unicodedata
from functools import cache
from typing import Any

MAX_WORDS = 100
MAX_CHARACTERS = 1000


@cache
def _pattern() -> Any:
    import regex

    # These scripts put no spaces between words, so each character is a token.
    unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
    return regex.compile(
        rf"""
          \d+(?:[.,:]\d+)+                      # 3.5, 1,000, 10:30
        | [[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]+
        | (?<=\p{{L}})'(?:s|t|d|m|re|ll|ve)\b
        | [{unspaced}--\p{{P}}]\p{{M}}*
        | [\p{{S}}%&\#@*]
        """,
        regex.VERBOSE | regex.VERSION1,
    )


def tokenize(question: str) -> list[str]:
    text = unicodedata.normalize("NFKC", question).lower().replace("’", "'")
    return list(_pattern().findall(text))


def question_problem(question: str) -> str | None:
    """Why a question cannot be asked, if it cannot."""
    if len(question) > MAX_CHARACTERS:
        return f"the question has {len(question):,} characters; the limit is {MAX_CHARACTERS:,}"
    count = len(tokenize(question))
    if count > MAX_WORDS:
        return f"the question has {count} words; the limit is {MAX_WORDS}"
    if not question.strip():
        return "the question is empty"
    return None if count else f"the question '{question.strip()[:20]}' has no words"
