"""Turning a user's file into text or JSON."""

import codecs
import gzip
import zlib
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import PipelineError


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return file.read(most).removeprefix(codecs.BOM_UTF8)
    except (OSError, EOFError, zlib.error) as error:
        raise PipelineError(
            f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from None


def decode_text(content: bytes, path: Path) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        row = len(content[: error.start + 1].splitlines())
        raise PipelineError(
            f"{path}, row {row}: the text is not UTF-8. Save the file as UTF-8 "
            "(in a spreadsheet, as 'CSV UTF-8')."
        ) from None


def read_json(path: Path, shape: Any) -> Any:
    content = read_bytes(path)
    try:
        return msgspec.json.Decoder(shape, float_hook=str).decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        decode_text(content, path)  # names the row, if the encoding is the cause
        raise PipelineError(f"{path} is not the JSON that was expected: {error}.") from None


def whole(identifier: str) -> str:
    """An id that passed through a column of floats, 42.0, is 42."""
    if identifier.endswith(".0") and identifier[:-2].isdecimal():
        return identifier[:-2]
    return identifier


def as_text(value: object) -> str:
    """A cell is text, whatever type its file gave it: the number 2 is "2"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, list | dict | bytes):
        raise TypeError(f"expected text, and found {str(value)[:40]}")
    return str(value)
