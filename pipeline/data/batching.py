"""Which questions go into which batch. Those on one image stay together, to share its work."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.models.grouping import unroll


def shuffled_plan(
    images: NDArray, batch_size: int, group_size: int, seed: Sequence[int]
) -> list[NDArray]:
    """Every question once. Each image's are dealt into even groups, and the groups shuffled."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(images))
    order = order[np.argsort(images[order], kind="stable")]
    counts = np.bincount(images)
    image, position = unroll(counts)
    groups = -(-counts // group_size)
    group = (np.cumsum(groups) - groups)[image] + position % groups[image]
    order = order[np.argsort(random.permutation(groups.sum())[group], kind="stable")]
    # Even batches: a last one of two questions would take as large a step as a full one.
    return np.array_split(order, -(-len(order) // batch_size))


def ordered_plan(images: NDArray, batch_size: int, most_images: int) -> list[NDArray]:
    """Every question once, image after image. Like images are neighbours, for less padding."""
    order = np.lexsort((images, np.bincount(images)[images]))
    image_number = np.cumsum(np.diff(images[order], prepend=-1) != 0)
    plan, start = [], 0
    while start < len(order):
        limit = int(np.searchsorted(image_number, image_number[start] + most_images))
        plan.append(order[start : min(start + batch_size, limit)])
        start += len(plan[-1])
    return plan
