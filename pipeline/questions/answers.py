"""When two answers are the same. Choices, training, scores and reports all go by this."""

import re
import unicodedata
from functools import lru_cache

WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


@lru_cache(1 << 14)
def answer_class(text: str) -> str:
    """Letter case, spacing and Unicode composition do not count, and 2.0 is 2.

    Other spellings of a number stay apart, since 007 and 2.10 may be codes.
    """
    folded = unicodedata.normalize("NFD", text).casefold()
    folded = " ".join(unicodedata.normalize("NFC", folded).split())
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(folded)) else folded
