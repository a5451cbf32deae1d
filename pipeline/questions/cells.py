"""What one cell says. Each function raises ValueError for a cell that it cannot read."""

import ast
import csv
import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pipeline.questions.choices import Choices
from pipeline.questions.formats.files import decode_json
from pipeline.questions.matching import CONTENT

QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
QUOTED_LIST = re.compile(rf"\[\s*+(?:{QUOTED}\s*+,?\s*+)*+\]")
COMMA = re.compile(r"(?<![0-9]),|,(?![0-9])")  # but for that of 1,000
LETTER = re.compile(r"(?<![^\s,;|])\(?([A-Za-z])[.:)]")
ANSWER_KEYS = ("answer", "answers", "text", "choices", "content")  # VQA's, Label Studio's, chats'
IMAGE_KEYS = ("bytes", "data", "path", "url")
# An address that holds a picture, or how JPEG, PNG, GIF, WebP, BMP and TIFF begin in base64.
BASE64 = re.compile(
    r"(data:[^,]*;base64,)|(?:/9j/|iVBOR|R0lGO|UklGR|Qk[0-3].{5}AAAA|SUkqA|TU0AK)[^.]{60,}$"
)
ANSWER_OBJECT = re.compile(rf"""\[?\s*\{{(?s:.*?)["'](?:{"|".join(ANSWER_KEYS)})["']\s*:""")


@dataclass(frozen=True)
class Embedded:
    """In place of a picture's bytes."""

    key: str
    path: str | None


@dataclass(frozen=True)
class Formatted:
    """A workbook's cell that is shown otherwise than it is stored, as 0.45 is as 45%."""

    value: Any
    text: str | None  # None where we cannot tell
    code: str = ""


def as_text(cell: Any) -> str:
    """A cell is text, whatever type its file gave it: the number 2 is "2"."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Formatted):
        if cell.text is None:
            raise ValueError(
                f"cannot tell how the format {cell.code} shows {cell.value}. Save the sheet as "
                "CSV, which holds each cell as it is shown"
            )
        return cell.text
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list | dict | bytes | Embedded):
        raise ValueError(f"expected text, and found {shown(cell)}")
    return str(cell)


def shown(value: object) -> str:
    try:
        return str(value)[:80]
    except RecursionError:
        return "deeply nested lists or objects"


def text_of(cell: Any) -> str:
    return (cell if type(cell) is str else as_text(cell)).strip()


def label_of(cell: Any) -> str:
    """An id, group or type. An id that passed through a column of floats, 42.0, is 42."""
    if (
        isinstance(cell, Formatted)
        and type(cell.value) is int
        and not (cell.text or "").isdecimal()
    ):
        cell = cell.value  # 1,234 and 7.00 are the ids 1234 and 7
    text = ", ".join(map(text_of, cell)) if type(cell) is list else text_of(cell)
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def image_of(cell: Any) -> str:
    """The one picture that the cell names, however often."""
    if type(cell) is str and cell[:1] == "[" and QUOTED_LIST.fullmatch(cell.strip()):
        cell = _printed(cell.strip(), plural=True)
    if isinstance(cell, list):
        if len(images := set(map(image_of, cell)) - {""}) > 1:
            raise ValueError(
                f"the question has {len(images)} pictures, and a model takes one. Leave out such "
                "questions, or join each one's pictures into one. If a single field holds the "
                "picture that counts, name it with --columns image=FIELD"
            )
        return images.pop() if images else ""
    if isinstance(cell, Embedded):
        return CONTENT + cell.key
    if isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, IMAGE_KEYS)), cell if any(cell.values()) else None)
    if isinstance(cell, bytes) or (isinstance(cell, str) and BASE64.match(cell.lstrip())):
        raise ValueError(
            f"the cell holds a picture {'as bytes' if isinstance(cell, bytes) else 'in base64'}, "
            "and this layout is not read. Save the pictures as files, and name those; or load the "
            "rows in Python, and pass them as data="
        )
    return label_of(cell)


def embedded_in(cell: Any) -> Embedded | None:
    items = cell if isinstance(cell, list) else [cell]
    return next((item for item in items if isinstance(item, Embedded)), None)


def answers_of(cell: Any, plural: bool = False) -> list[str]:
    """One answer, a real list or object, or one as JSON, Python or NumPy print it into a cell."""
    if type(cell) is str:
        text = cell.strip()
        if not text.startswith(("[", "{")) or (cell := _printed(text, plural)) is text:
            return [text] if text else []
    answers: list[str] = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict):
            key = next((key for key in ANSWER_KEYS if key in item), None)
            item = said_in(item[key]) if key == "content" else item.get(key, item)
        for one in item if isinstance(item, list) else [item]:
            answers.append(text_of(one.get("text", one) if isinstance(one, dict) else one))
    return [answer for answer in answers if answer]


def said_in(message: Any) -> Any:
    """The text of a chat's message, which may come in typed parts."""
    parts = message if isinstance(message, list) else [message]
    if not all(isinstance(part, dict) for part in parts):
        return message
    return " ".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def parse_choices(cell: Any) -> list[str]:
    """A real list, a printed list, or text with commas; a choice that has a comma is quoted."""
    return list(filter(None, choices_of(cell).unprefixed().texts))


def choices_of(cell: Any) -> Choices:
    """As `parse_choices`, with their labels and their gaps."""
    if isinstance(cell, str):
        text = cell.strip()
        if text[:1] + text[-1:] == "{}" and ":" in text:
            cell = _literal(text)
        elif text.startswith("["):
            cell = _printed(text, plural=True)
        else:
            cell = _separated(text)
    match cell:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case dict() if not cell.keys() & set(ANSWER_KEYS):  # {"A": "red", "B": "blue"}
            texts, labels = list(cell.values()), list(cell)
        case [{"label": _, "text": _}, *_] if all(isinstance(item, dict) for item in cell):
            texts, labels = cell, [item.get("label") for item in cell]
        case list() if not any(isinstance(item, list | dict) for item in cell):
            texts, labels = cell, []
        case _:
            return Choices(answers_of(cell, plural=True))
    plain = [text_of(t.get("text") if isinstance(t, dict) else t) for t in texts]
    return Choices(plain, list(map(label_of, labels)))


def _separated(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and not any(line.endswith(",") for line in lines):
        return lines
    text = " ".join(lines)
    if text == "nan":  # as pandas prints a gap
        return []
    if len(lettered := _lettered(text)) > 1:
        return lettered
    separator = "," if COMMA.search(text) else next((s for s in ";|" if s in text), ",")
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"cannot read the choices: {error}") from None


def _lettered(text: str) -> list[str]:
    """`(A) red (B) dark, dull green`, cut before each letter of the alphabet in turn."""
    starts: list[int] = []
    for found in LETTER.finditer(text) if LETTER.match(text) else ():
        if ord(found[1].lower()) - ord("a") == len(starts):
            starts.append(found.start())
    return [text[start:end].strip(" ,;|") for start, end in pairwise([*starts, len(text)])]


def _printed(text: str, plural: bool) -> Any:
    """The list or object that the text spells; else the text itself."""
    if QUOTED_LIST.fullmatch(text):
        return [_literal(item) if "\\" in item else item[1:-1] for item in re.findall(QUOTED, text)]
    if ANSWER_OBJECT.match(text) or (plural and text[0] + text[-1] == "[]"):
        return _literal(text)
    return text


def _literal(text: str) -> Any:
    try:
        return decode_json(text.encode())
    except ValueError:
        try:
            return ast.literal_eval(text)
        except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
            raise ValueError(f'cannot read the list {text[:60]}; write it as ["a", "b"]') from None
