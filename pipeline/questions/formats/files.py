"""Turning a user's file into bytes, text or JSON."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import msgspec

from pipeline.errors import PipelineError

HEAD_BYTES = 1 << 16
# Records stay as bytes until their batch's turn, so a large file is never all Python objects.
CONTAINER = list[msgspec.Raw] | dict[str, msgspec.Raw]
# A packed file may unpack to the larger of these. VQA's annotations unpack to under 20 times.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 256_000_000, 100
# Python writes these for a gap in a column of numbers, though JSON has no such words.
NOT_A_NUMBER = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_unpacked(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES and size > MAX_UNPACKED_RATIO * path.stat().st_size:
        raise PipelineError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB and to more than "
            f"{MAX_UNPACKED_RATIO} times its size, which is the limit. If it is sound, "
            "give it unpacked."
        )


class _Unpacking(gzip.GzipFile):
    """Text is read through `read1`, and `read_bytes` does the same."""

    def read1(self, size: int = -1) -> bytes:
        content = super().read1(size)
        check_unpacked(Path(self.name), self.tell())
        return content


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with _Unpacking(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise PipelineError(f"Cannot read {path}: {reason}.") from None


@contextmanager
def opened_text(path: Path) -> Iterator[IO[str]]:
    try:
        with opened(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig", newline="")
    except UnicodeDecodeError:
        decode_text(read_bytes(path), path)  # names the row
        raise


def read_bytes(path: Path, most: int = -1) -> bytes:
    with opened(path) as file:
        if most >= 0 or not isinstance(file, _Unpacking):
            return bytes(file.read(most)).removeprefix(codecs.BOM_UTF8)
        content = io.BytesIO()
        while part := file.read1(1 << 20):
            content.write(part)
        return content.getvalue().removeprefix(codecs.BOM_UTF8)


def decode_text(content: bytes, path: Path) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        row = len(content[: error.start + 1].splitlines())
        raise PipelineError(
            f"{path}, row {row}: the text is not UTF-8. Save the file as UTF-8 "
            "(in a spreadsheet, as 'CSV UTF-8')."
        ) from None


@cache
def _decoder(shape: Any, spelt: bool) -> Any:
    return msgspec.json.Decoder(shape, float_hook=str if spelt else None)


def decode_json(content: Any, shape: Any = Any, spelt: bool = True) -> Any:
    """Raises ValueError. With `spelt`, a fraction stays as it was written: 2.50 is "2.50"."""
    try:
        try:
            return _decoder(shape, spelt).decode(content)
        except msgspec.DecodeError:
            if re.search(b"NaN|Infinity", content):
                nulled = NOT_A_NUMBER.sub(lambda match: match[1] or b"null", content)
                if nulled != bytes(content):
                    return decode_json(nulled, shape, spelt)
            if shape in (Any, CONTAINER) and re.search(rb"\\u[dD][89a-fA-F]", content):
                return _with_half_characters(bytes(content), shape, spelt)
            raise
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply") from None
    except UnicodeDecodeError:
        raise ValueError("the text is not UTF-8. Save the file as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ValueError(error) from None


def _with_half_characters(content: bytes, shape: Any, spelt: bool) -> Any:
    """Only this slower decoder lets half an emoji through, to be its own row's fault."""
    found = json.loads(content, parse_float=str if spelt else float)
    if shape is Any:
        return found
    if isinstance(found, dict):
        return {key: msgspec.Raw(json.dumps(item).encode()) for key, item in found.items()}
    return [msgspec.Raw(json.dumps(item).encode()) for item in found]


def read_json(path: Path, shape: Any) -> Any:
    content = read_bytes(path)
    try:
        return decode_json(content, shape)
    except ValueError as error:
        decode_text(content, path)  # names the row, if the encoding is the cause
        raise PipelineError(f"{path} is not the JSON that was expected: {error}.") from None
