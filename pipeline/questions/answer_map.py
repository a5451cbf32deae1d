"""Spellings that the user has declared to be one answer."""

from collections.abc import Iterable
from itertools import repeat

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.questions.answers import answer_class


class AnswerMap(msgspec.Struct, frozen=True):
    name: str
    means: dict[str, str]  # by `answer_class`. No answer that is meant means a further one

    @classmethod
    def of(cls, name: str, pairs: Iterable[tuple[str, str]]) -> AnswerMap:
        """If a means b and b means c, both mean c."""
        means: dict[str, str] = {}

        def last(answer: str) -> str:
            while answer_class(answer) in means:
                answer = means[answer_class(answer)]
            return answer

        for pair in pairs:
            spelling, meant = map(last, pair)
            if answer_class(spelling) != answer_class(meant):
                means[answer_class(spelling)] = meant
        return cls(name, {spelling: last(spelling) for spelling in means})

    @classmethod
    def joined(cls, maps: Iterable[AnswerMap | None]) -> AnswerMap | None:
        """What any of them merges is merged."""
        given = [each for each in maps if each]
        name = " and ".join(dict.fromkeys(each.name for each in given))
        return cls.of(name, (p for each in given for p in each.means.items())) if given else None

    def apply(self, answers: Iterable[str], choices: pa.ChunkedArray | None = None) -> list[str]:
        """`choices` are those of each answer's question. An answer stays one of its choices."""
        kept = repeat(0) if choices is None else pc.list_value_length(choices).to_pylist()
        pairs = zip(answers, kept, strict=False)
        return [a if is_kept else self.means.get(answer_class(a), a) for a, is_kept in pairs]
