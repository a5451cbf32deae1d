"""The words that a model reads and the answers that it can give."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.questions.answers import answer_class
from pipeline.questions.named import Spellings, spellings_of
from pipeline.questions.table import distinct, flat_answers
from pipeline.questions.tokens import tokenize

UNKNOWN = "<unknown>"  # word 0. There is no padding word: batches are packed.
# Common answers are the first FEW, and any that repeat. Common words occur OFTEN times.
FEW, OFTEN, MOST_WORDS = 300, 5, 1_500


def _words_of(questions: Sequence[str]) -> set[str]:
    # No token spans a space, so each distinct piece between spaces is tokenised once.
    pieces = set(chain.from_iterable(map(str.split, questions)))
    return {word for piece in pieces for word in tokenize(piece)}


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    answers: list[str]

    @classmethod
    def of(cls, table: pa.Table, most_answers: int) -> Vocabulary:
        """Every word, and the most frequent answers, each in its most frequent spelling."""
        words = sorted(_words_of(distinct(table["question"])[0]))
        spellings, codes = distinct(flat_answers(table)[0])
        totals: Counter[str] = Counter()
        shown: dict[str, str] = {}
        for negative, spelling in sorted(
            zip((-np.bincount(codes)).tolist(), spellings, strict=True)
        ):
            if key := answer_class(spelling):
                totals[key] -= negative
                shown.setdefault(key, spelling.strip())
        kept = sorted(totals, key=lambda key: (-totals[key], key))[:most_answers]
        return cls([UNKNOWN, *words], [shown[key] for key in kept])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

    def new_words(self, questions: Sequence[str]) -> list[str]:
        return sorted(_words_of(questions) - self._numbers.keys())

    def encode(
        self, questions: Sequence[str], new: Sequence[str] = ()
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the questions' word numbers end to end, and each question's length.

        The `new` words count down from -1.
        """
        numbers = ChainMap(self._numbers, {word: -at for at, word in enumerate(new, 1)})
        known: dict[str, list[int]] = {}
        tokens: list[int] = []
        ends = [0]
        for question in questions:
            for piece in question.split():
                if piece not in known:
                    known[piece] = [numbers.get(word, 0) for word in tokenize(piece)]
                tokens += known[piece]
            ends.append(len(tokens))
        return np.array(tokens, np.int32), np.diff(ends)

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {answer_class(answer): at for at, answer in reversed([*enumerate(self.answers)])}

    @cached_property
    def spellings(self) -> Spellings:
        return spellings_of(self.answers)

    def common(self, table: pa.Table) -> list[str]:
        """The answers and the words that a table has often enough to be worth most care."""
        spellings, codes = distinct(flat_answers(table)[0])
        given = np.bincount(self.answer_numbers(spellings)[codes] + 1)[1:]
        has_choices = pc.list_value_length(table["choices"]).to_numpy().any()
        answers = self.answers if has_choices else self.answers[: max(FEW, int(sum(given > 1)))]
        texts, text_of = distinct(table["question"])
        tokens, lengths = self.encode(texts)
        uses = np.bincount(tokens, np.repeat(np.bincount(text_of), lengths))
        often = [at for at in np.argsort(-uses, kind="stable")[:MOST_WORDS] if uses[at] >= OFTEN]
        return list(dict.fromkeys([*answers, *(self.words[at] for at in often)]))

    def answer_numbers(self, answers: Sequence[str]) -> NDArray[np.int64]:
        """-1 for an answer that the model cannot give."""
        return np.array([self._classes.get(answer_class(a), -1) for a in answers], np.int64)
