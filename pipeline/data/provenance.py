"""Recognising questions and pictures that a run was trained on, wherever they now stand."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from pipeline.data.images import Images
from pipeline.questions.table import distinct
from pipeline.runs.folder import TRAINED_ON, Run, SavedModel
from pipeline.system.tensors import Tensors

NAMED = 3


class Overlap(NamedTuple):
    """How much of a split was also trained on."""

    questions: int
    images: int | None  # runs of formats 1 and 2 did not record them
    examples: tuple[str, ...] = ()  # the first of those questions


def _hashes(texts: Sequence[str]) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def column_hashes(column: pa.ChunkedArray) -> NDArray[np.uint64]:
    texts, text_of = distinct(column)
    return _hashes(texts)[text_of]


def fingerprints(questions: pa.ChunkedArray, images: Images) -> NDArray[np.int64]:
    """A hash of each question's text with its image's content."""
    return (column_hashes(questions) ^ _hashes(images.keys)[images.of_question]).view("<i8")


def _plain(questions: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without letter case, spacing or punctuation, but for the signs and points of numbers."""
    folded = pc.utf8_lower(pc.utf8_normalize(questions, "NFKC"))
    return pc.replace_substring_regex(folded, r"([-./]\d)|[\pP\pZ\s]", r"\1")


def record(table: pa.Table, images: Images, val: Images | None = None) -> Tensors:
    """`val` is for a model that may train on some of val's pictures."""
    seen = {"questions": fingerprints(_plain(table["question"]), images)}
    seen["images"] = _hashes(images.keys).view("<i8")
    if val is not None:
        seen["val_images"] = _hashes(val.keys).view("<i8")
    return {name: torch.from_numpy(np.unique(hashes)) for name, hashes in seen.items()}


def trained_on(run: SavedModel[Run]) -> Tensors:
    """The record of all that any member was trained on."""
    records = [member.tensors(TRAINED_ON)[0] for member in run.members]
    if not run.first.manifest.division.parts:
        return records[0]
    return {name: torch.cat([seen[name] for seen in records]).unique() for name in records[0]}


def among(keys: Sequence[str], recorded: torch.Tensor) -> NDArray[np.bool_]:
    return np.isin(_hashes(keys).view("<i8"), recorded.numpy())


def overlap(seen: Tensors, table: pa.Table, images: Images) -> Overlap:
    if "questions" in seen:
        asked, known = fingerprints(_plain(table["question"]), images), seen["questions"]
        pictures = int(among(images.keys, seen["images"]).sum())
    else:
        asked, known, pictures = fingerprints(table["question"], images), seen["fingerprints"], None
    rows = np.flatnonzero(np.isin(asked, known.numpy()))
    named = tuple(
        f"'{table['question'][row].as_py()[:80]}' about {images.names[images.of_question[row]]}"
        for row in rows[:NAMED]
    )
    return Overlap(len(rows), pictures, named)


def lost_images(seen: Tensors, keys: Sequence[str], kind: str = "images") -> int:
    """How many of the training pictures are not among `keys`. Formats 1 and 2 cannot tell."""
    if kind not in seen:
        return 0
    return int(np.isin(seen[kind].numpy(), _hashes(keys).view("<i8"), invert=True).sum())


def overlap_note(found: Overlap, questions: int, images: int, split: str) -> str | None:
    if found.questions:
        also = "" if found.images is None else f" and {found.images:,} of its {images:,} pictures"
        return (
            f"TRAINED ON {found.questions:,} of the {questions:,} questions of '{split}'{also}. "
            f"On {'that question' if found.questions == 1 else 'those questions'} the score "
            f"measures memory, not accuracy: {'; '.join(found.examples)}"
            + f"; and {found.questions - NAMED:,} more" * (found.questions > NAMED)
            + "."
        )
    if found.images:
        return (
            f"trained on {found.images:,} of the {images:,} pictures of '{split}', with other "
            "questions. Expect a lower score on new pictures."
        )
    return None
