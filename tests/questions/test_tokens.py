import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.questions.tokens import tokenize
from pipeline.text.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("What’s in the MAN's hand?", "what 's in the man 's hand"),
        ("¿Qué hora es, 10:30 o 3.5", "qué hora es 10:30 o 3.5"),
        ("这是什么颜色？", "这 是 什 么 颜 色"),
        ("यह क्या है?", "यह क्या है"),
        ("ما هذا؟", "ما هذا"),
        ("Что это", "что это"),
        ("이것은 무엇입니까?", "이것은 무엇입니까"),
        ("これはＴＶですか", "こ れ は tv で す か"),
        ("นี่อะไร", "นี่ อ ะ ไ ร"),
    ],
)
def test_words_in_any_script(question, words):
    assert tokenize(question) == words.split()


@given(st.text(max_size=30))
def test_the_vocabulary_encodes_as_the_tokenizer_splits(text):
    question = f"is {text}"
    vocabulary = Vocabulary.of(pa.table({"question": [question], "answers": [["x"]]}), 1)
    assert [vocabulary.words[n] for n in vocabulary.encode([question])[0]] == tokenize(question)
