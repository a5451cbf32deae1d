"""The answers that a question names, as "Is it a CT or an MRI?" does. It imports no torch."""

from collections.abc import Mapping, Sequence

from pipeline.questions.tokens import tokenize

LONGEST, REACH = 3, 3  # words in an answer, and between it and an "or"
NAMED, OFFERED = 1, 2  # anywhere in the question; beside an "or"
ORS = frozenset({"or", "ou", "oder", "или", "或", "还", "還"})  # 还是 is two tokens
Spellings = Mapping[tuple[str, ...], int]


def spellings_of(answers: Sequence[str], first: int = 0) -> Spellings:
    """Each short answer's number, by its words."""
    each = reversed([*enumerate(map(tokenize, answers), first)])
    return {tuple(words): at for at, words in each if 0 < len(words) <= LONGEST}


def named_in(words: Sequence[str], spellings: Spellings) -> list[tuple[int, int]]:
    """Answers' numbers, each with NAMED or OFFERED."""
    ors, found = [at for at, word in enumerate(words) if word in ORS], dict[int, int]()
    for start in range(len(words)):
        for end in range(start + 1, min(len(words), start + LONGEST) + 1):
            if (answer := spellings.get(tuple(words[start:end]))) is not None:
                beside = any(end <= at < end + REACH or at < start <= at + REACH for at in ors)
                found[answer] = max(found.get(answer, NAMED), OFFERED if beside else NAMED)
    return list(found.items())
