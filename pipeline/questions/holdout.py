"""The splits that we make. They go by pictures' contents, never by names or the rows' order."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.errors import PipelineError
from pipeline.questions.table import distinct

SHARE = 0.1
SEED = 0  # not the run's seed: runs with different seeds must be scored on the same pictures

type Texts = Sequence[str] | pa.ChunkedArray


def hold_out(keys: Texts, groups: Texts) -> NDArray[np.bool_]:
    """The questions on about a tenth of the pictures; none, if the pictures cannot be parted."""
    unit_of, sizes = _units(keys, groups)
    held = np.zeros(len(sizes), bool)
    lacking = round(SHARE * sizes.sum())
    for unit, size in enumerate(sizes.tolist()):
        if size < 2 * lacking:  # it brings the total nearer to a tenth
            held[unit], lacking = True, lacking - size
    if len(sizes) > 1 and not held.any():
        held[sizes.argmin()] = True
    return held[unit_of]


def folds(keys: Texts, groups: Texts, k: int) -> NDArray[np.intp]:
    """Each question's fold, from 0. The folds have about as many pictures each."""
    unit_of, sizes = _units(keys, groups)
    if not 2 <= k <= len(sizes):
        raise PipelineError(
            f"Cannot make {k} folds: it takes at least 2, and at most one for each of the "
            f"{len(sizes):,} separate pictures or groups. Change --folds."
        )
    fold_of, filled = np.zeros(len(sizes), np.intp), np.zeros(k, np.intp)
    for unit in np.argsort(-sizes, kind="stable"):
        fold_of[unit] = filled.argmin()
        filled[fold_of[unit]] += sizes[unit]
    return fold_of[unit_of]


def most_folds(keys: Texts, groups: Texts) -> int:
    return len(_units(keys, groups)[1])


def held_by_name(table: pa.Table) -> NDArray[np.bool_]:
    """The val split of runs of formats 1 and 2. It leaks copies, so no new run uses it."""
    names, name_of = distinct(table["image"])
    images = [re.sub(r"\.[a-z]{3,4}$", "", name.lower().replace("\\", "/")) for name in names]
    order = sorted(set(images), key=_lot)
    held = set(order[: max(1, round(SHARE * len(order)))] if len(order) > 1 else [])
    return np.array([image in held for image in images], bool)[name_of]


def shared_groups(first: pa.Table, second: pa.Table) -> list[str]:
    """The groups that have questions in both tables."""
    return sorted(set(distinct(first["group"])[0]) & set(distinct(second["group"])[0]) - {""})


def _lot(text: str) -> bytes:
    return hashlib.sha256(f"{SEED}:{text}".encode()).digest()


def _units(keys: Texts, groups: Texts) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pictures that a chain of groups links are one unit. Units are numbered in a shuffled order.

    Returns each question's unit, and each unit's number of pictures.
    """
    pictures, picture_of = distinct(_column(keys))
    names, group_of = distinct(_column(groups))
    shuffled = sorted(range(len(pictures)), key=lambda at: _lot(pictures[at]))
    rank_of = np.argsort(shuffled)[picture_of]
    leader = list(range(len(pictures)))

    def root(picture: int) -> int:
        while leader[picture] != picture:
            leader[picture] = leader[leader[picture]]
            picture = leader[picture]
        return picture

    first: dict[int, int] = {}
    for picture, group in set(zip(rank_of.tolist(), group_of.tolist(), strict=True)):
        if names[group]:
            low, high = sorted((root(picture), root(first.setdefault(group, picture))))
            leader[high] = low
    roots = [root(picture) for picture in range(len(pictures))]
    _, unit_of, sizes = np.unique(roots, return_inverse=True, return_counts=True)
    return unit_of[rank_of], sizes


def _column(texts: Texts) -> pa.ChunkedArray:
    if isinstance(texts, pa.ChunkedArray):
        return texts
    return pa.chunked_array([pa.array(texts, pa.string())])
