import pytest

from pipeline.questions.named import NAMED, OFFERED, named_in, spellings_of
from pipeline.questions.tokens import tokenize

ANSWERS = ["CT", "X-Ray", "left lung", "lung", "bed", "肺", "肝"]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is this an x ray or a CT?", {"X-Ray": OFFERED, "CT": OFFERED}),
        ("What is on the bed?", {"bed": NAMED}),
        ("Is the bed in the room red or white?", {"bed": NAMED}),
        ("Is the left lung healthy?", {"left lung": NAMED, "lung": NAMED}),
        ("Is it a bedroom?", {}),
        ("这是肺还是肝?", {"肺": OFFERED, "肝": OFFERED}),
    ],
)
def test_answers_are_found_as_whole_words(question, expected):
    found = named_in(tokenize(question), spellings_of(ANSWERS))
    assert {ANSWERS[at]: kind for at, kind in found} == expected
