"""Pictures, questions and choices as callers hand them over, checked and paired."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.errors import PipelineError
from pipeline.pictures.decoding import Job
from pipeline.pictures.images import BadImageError
from pipeline.pictures.sources import MAX_FILE_BYTES, Source
from pipeline.questions.answers import answer_class
from pipeline.questions.cells import as_text, parse_choices, shown
from pipeline.questions.tokens import question_problem
from pipeline.system.files import printable

Picture = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | NDArray
Choices = Iterable[str] | Iterable[Iterable[str] | str | None] | None
BYTES = bytes | bytearray | memoryview


class Question(NamedTuple):
    """One that `checked` has passed."""

    text: str
    choices: Sequence[str] = ()


def checked(question: object, choices: object = None) -> Question:
    """Refuse what cannot be asked. A missing value, such as NaN, counts as empty."""
    text = _text(question, "the question")
    if problem := question_problem(text):
        raise PipelineError(f"Cannot ask '{text[:60]}': {problem}.")
    return Question(text, checked_choices(choices))


def checked_choices(choices: object) -> list[str]:
    """From a list, or from text as a table's cell would have it."""
    if isinstance(choices, str):
        return _from_cell(choices)
    listed = _as_list(choices)
    spellings: dict[str, str] = {}  # a choice that is given twice would have its chance halved
    for choice in [choices] if listed is None else listed:
        if text := _text(choice, "a choice"):
            spellings.setdefault(answer_class(text), text)
    return list(spellings.values())


def split_choices(text: str) -> list[str]:
    """`a,b,c`, or a printed list."""
    try:
        return parse_choices(_text(text, "the choices"))
    except ValueError as error:
        raise PipelineError(f"Cannot read the choices ({error}). Write them as a,b,c.") from None


def _from_cell(cell: str) -> list[str]:
    if len(listed := split_choices(cell)) == 1:
        raise PipelineError(
            f"Expected a list of choices for this question, and found '{listed[0][:60]}'."
        )
    return checked_choices(listed)


def _text(value: object, subject: str) -> str:
    try:
        if _as_list(value) is not None:
            raise ValueError(f"expected text, and found {shown(value)}")
        text = as_text(_plain(value)).strip()
        text.encode()
    except UnicodeEncodeError as error:
        raise PipelineError(
            f"Cannot read {subject}: {text[error.start]!a} is half a character, or a byte that "
            "is not UTF-8."
        ) from None
    except ValueError as error:
        raise PipelineError(f"Cannot read {subject}: {error}.") from None
    return text


def _plain(value: Any) -> Any:
    """Python's own value for NumPy's or Arrow's, and None for NaN and pandas' NA."""
    if isinstance(value, str):
        return value
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    value = value.as_py() if hasattr(value, "as_py") else value
    return value if (value == value) is True else None


def _as_list(values: Any) -> list[Any] | None:
    """None for a single value."""
    if isinstance(values, str | BYTES | Mapping) or not isinstance(values, Iterable):
        return None
    if hasattr(values, "__array__"):  # iterating over a data frame would give its columns' names
        return list(array) if (array := np.asarray(values)).ndim else None
    return list(values)


def is_one_picture(image: Any) -> bool:
    if isinstance(image, Image.Image) or hasattr(image, "read"):
        return True
    if hasattr(image, "__array__"):
        array = np.asarray(image)
        return array.ndim == 0 or (array.ndim in (2, 3) and array.dtype.kind not in "OSUT")
    return isinstance(image, str | BYTES | Mapping) or not isinstance(image, Iterable)


def is_one_question(question: object) -> bool:
    return isinstance(question, str) or not isinstance(question, Iterable)


def pairs(image: Any, question: Any, choices: Any) -> tuple[list[Job], list[int], list[Any], list]:
    """The distinct pictures; and for each pair its picture's number, question and choices."""
    given = [image] if is_one_picture(image) else _as_list(image) or []
    questions = _as_list(question)
    questions = [question] * len(given) if questions is None else questions
    given *= len(questions) if is_one_picture(image) else 1
    if len(given) != len(questions):
        raise PipelineError(f"Got {len(given)} images for {len(questions)} questions.")
    numbers, pictures, picture_of = dict[object, int](), list[Job](), []
    for row, one in enumerate(given):
        same = os.fspath(one) if isinstance(one, str | os.PathLike) else id(one)
        if same not in numbers:
            numbers[same] = len(pictures)
            pictures.append(job_for(one, f"at index {row}" if len(given) > 1 else "given"))
        picture_of.append(numbers[same])
    return pictures, picture_of, questions, _choices_for_each(choices, len(questions))


def _choices_for_each(choices: Any, count: int) -> list[Any]:
    listed = [] if choices is None else _as_list(choices)
    if listed is not None and all(map(_is_one_choice, listed)):
        with suppress(ValueError):
            if (
                listed
                and len(listed) == count
                and all(len(parse_choices(one)) > 1 for one in listed)
            ):
                raise PipelineError(
                    f"Is '{listed[0]}' one choice, or the first question's list of them? Give a "
                    "list of choices for each question."
                )
        return [listed] * count
    if listed is None or len(listed) != count:
        raise PipelineError("Give one list of choices, or one such list for each question.")
    return listed


def _is_one_choice(value: object) -> bool:
    return is_one_question(value) and _plain(value) not in (None, "")


def job_for(picture: Any, unnamed: str = "given") -> Job:
    """What is wrong with the picture is left in the job, to mark only its own rows."""
    try:
        if isinstance(picture, str | os.PathLike):
            if b"\0" in (path := os.fsencode(picture)):
                raise ValueError("no path holds a null character")
            return Job(printable(os.fsdecode(path)), Source(os.fsdecode(path)))
        return Job(unnamed, _content(picture))
    except BadImageError as error:
        return Job(unnamed, error)
    except (OSError, ValueError, TypeError, SyntaxError) as error:
        return Job(unnamed, BadImageError(f"cannot be read ({error})"))


def _content(picture: Any) -> bytes | Image.Image:
    if isinstance(picture, Image.Image):
        picture.load()  # now, because two encoders' threads must not load it at once
        return picture
    if isinstance(picture, io.TextIOBase):
        raise BadImageError("the file is open for text; open it with 'rb'")
    if hasattr(picture, "read"):
        with suppress(AttributeError, OSError):  # as Pillow does, so that it can be asked again
            picture.seek(0)
        picture = picture.read(MAX_FILE_BYTES + 1)
    if isinstance(picture, BYTES):
        if len(picture) > MAX_FILE_BYTES:
            raise BadImageError(f"larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return bytes(picture)
    if hasattr(picture, "__array__"):
        return _from_array(np.asarray(picture))
    raise BadImageError(
        f"expected a path, bytes, a file, a Pillow image or an array, and found {shown(picture)}"
    )


def _from_array(array: NDArray) -> bytes | Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    is_shaped = array.ndim > 1 and array.size and array.shape[2:] in ((), (3,), (4,))
    if not is_shaped or array.dtype.kind not in "buif":
        raise BadImageError(
            "expected numbers shaped (height, width) or (height, width, 1, 3 or 4), and found "
            f"{array.dtype} {array.shape}"
        )
    if array.dtype.kind == "b":
        array = array.astype(np.uint8) * 255
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    import tifffile

    # Deeper values follow the run's rules for files, and only a TIFF holds them all.
    kind = "rgb" if array.ndim == 3 else "minisblack"
    tifffile.imwrite(file := io.BytesIO(), array, photometric=kind)
    return file.getvalue()
