import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.system import files
from pipeline.system.shell import quoted


@given(st.lists(st.text()))
def test_a_posix_shell_gets_the_words_back(words):
    assert shlex.split(quoted(*words)) == words


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"C:\data\runs", r"C:\data\runs"),
        (r"C:\My Scans\a", r'"C:\My Scans\a"'),
        ("R&D\\", r'"R&D\\"'),
        ('is it "red"?', '"is it ""red""?"'),
        ("", '""'),
    ],
)
def test_windows_gets_double_quotes_where_it_needs_any(word, typed, monkeypatch):
    monkeypatch.setattr(files, "WINDOWS", True)
    assert quoted("--run", word) == f"--run {typed}"
