"""pytorch-vqa's HDF5: `features` (N, C, H, W) float16 and `ids` int32.

We add `names`, which keeps images that have no COCO id, and for lists of boxes `locations`.
"""

from collections.abc import Generator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from extract.feature_file import FeatureFile, Item
from pipeline.errors import PipelineError
from pipeline.questions.matching import image_number
from pipeline.store.reader import FeatureStore
from pipeline.system.console import Progress, human_bytes, say
from pipeline.system.hashes import content_key
from pipeline.system.outputs import writing
from pipeline.system.threads import map_ahead

BLOCK_BYTES = 16 << 20
SUFFIXES = (".h5", ".hdf5", ".hdf", "")


def open_hdf5(path: Path) -> FeatureFile:
    try:
        with h5py.File(path, "r") as file:
            count, channels, height, width = file["features"].shape
            ids = file["names"].asstr()[:] if "names" in file else file["ids"][:]
            names = [i.decode() if isinstance(i, bytes) else str(i) for i in ids]
            counts = file["locations"][:].tolist() if "locations" in file else None
            if not 0 < count == len(names):
                raise ValueError(f"{len(names)} ids for {count} images")
    except (OSError, KeyError, ValueError, AttributeError, TypeError) as error:
        raise PipelineError(
            f"{path} must be a whole HDF5 file with `features` (images, channels, height, width) "
            f"and as many `ids`: {error}."
        ) from None

    def items() -> Generator[Item]:
        step = max(1, BLOCK_BYTES // (2 * channels * height * width))
        with h5py.File(path, "r") as file:
            for start in range(0, count, step):
                for row, maps in enumerate(file["features"][start : start + step], start):
                    load = partial(_locations, maps, counts[row] if counts else None)
                    yield Item(names[row], content_key(maps.tobytes()), load)

    return FeatureFile(channels, height * width, None if counts else (height, width), count, items)


def _locations(maps: NDArray, count: int | None) -> NDArray:
    native = maps.astype(maps.dtype.newbyteorder("="), copy=False)
    return native.reshape(len(maps), -1).T[:count]


def export_hdf5(store: FeatureStore, path: Path) -> int:
    if path.suffix.lower() not in SUFFIXES:
        raise PipelineError(f"An export is HDF5, so name it {path.with_suffix('.h5')}.")
    if path.exists():
        raise PipelineError(f"{path} already exists. Remove it, or choose another name.")
    names, grid, channels = store.images, store.identity.grid, store.identity.channels
    if lacking := sorted(store.index.keys() - set(names)):
        store.keys(lacking)  # explains why
    if not names:
        raise PipelineError(f"{store.path} has no images to export.")
    ids = [image_number(name) for name in names]
    if len(set(ids)) < len(ids) or any(i is None or i >= 2**31 for i in ids):
        say("Not every image has its own COCO id, so `ids` counts from 0. `names` gives the names.")
        ids = list(range(len(names)))
    counts = store.locations(names)
    shape = (channels, *(grid or (max(counts), 1)))
    each = 2 * int(np.prod(shape))
    say(f"{path} needs {human_bytes(each * len(names))} of disk.")

    def block(start: int) -> NDArray:
        values = store.read(names[start : start + step]).half()
        if not values.isfinite().all():
            raise PipelineError(f"{store.path} has values beyond the range of float16.")
        padded = values.new_zeros(len(values), channels, shape[1] * shape[2])
        padded[..., : values.shape[1]] = values.mT
        return padded.unflatten(2, shape[1:]).numpy()

    step = max(1, BLOCK_BYTES // each)
    starts = range(0, len(names), step)
    with (
        writing(path, f"an export of {store.path}") as partial_file,
        h5py.File(partial_file, "w") as file,
        Progress("Exporting", len(names), "images") as progress,
    ):
        file["ids"] = np.array(ids, np.int32)
        file.create_dataset("names", data=names, dtype=h5py.string_dtype())
        if grid is None:
            file["locations"] = np.array(counts, np.int32)
        features = file.create_dataset("features", (len(names), *shape), "f2")
        for start, values in zip(starts, map_ahead(block, starts, 1, 2), strict=True):
            features[start : start + len(values)] = values
            progress.advance(len(values))
    return len(names)
