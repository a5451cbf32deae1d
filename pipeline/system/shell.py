"""Commands in hints, written so that the user's shell passes each word on unchanged."""

import re
import shlex

from pipeline.system import files


def quoted(*words: object) -> str:
    """cmd.exe keeps single quotes as part of a word. It and PowerShell both take double ones."""
    return " ".join(map(_for_windows if files.WINDOWS else shlex.quote, map(str, words)))


def _for_windows(word: str) -> str:
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    # Backslashes are doubled only where a quote follows them, the closing one included.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
