"""Recognising questions that a run was trained on, whatever split they now stand in."""

import hashlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.questions.table import distinct
from pipeline.runs.examples import Images


def _hashes(texts: list[str]) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def column_hashes(column: pa.ChunkedArray) -> NDArray[np.uint64]:
    texts, text_of = distinct(column)
    return _hashes(texts)[text_of]


def fingerprints(table: pa.Table, images: Images) -> NDArray[np.int64]:
    """A hash of each question's text with its image's content."""
    return (column_hashes(table["question"]) ^ _hashes(images.keys)[images.of_question]).view("<i8")
