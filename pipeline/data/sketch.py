"""How a pack notices that it is scored on its training pictures, without knowing any of them.

Each picture's hash gives a row of signs, and the sketch is the sign of each column's sum (SimHash).
With half a bit for each picture, one picture moves the test by half a standard error, which shows
nothing. A hundred of them move it by five.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.provenance import column_hashes
from pipeline.runs.folder import TRAINED_ON, Run, Saved, SavedModel
from pipeline.runs.pack import Packed

PICTURES_PER_BYTE, MOST_BYTES = 16, 128
STANDARD_ERRORS = 3.1  # other pictures get so far once in a thousand times


def sketch_of(run: SavedModel[Run]) -> str:
    """Empty for a handful of pictures, and for runs of formats 1 and 2, which recorded none."""
    seen = [member.tensors(TRAINED_ON)[0].get("images") for member in run.members]
    hashes = {one for some in seen if some is not None for one in some.numpy().view("<u8").tolist()}
    size = min(len(hashes) // PICTURES_PER_BYTE, MOST_BYTES)
    return np.packbits(_sums(list(hashes), size) > 0).tobytes().hex() if size else ""


def evidence(sketch: str, keys: Sequence[str]) -> float:
    """That these pictures are among the sketched ones, in standard errors."""
    signs = 2.0 * np.unpackbits(np.frombuffer(bytes.fromhex(sketch), np.uint8)) - 1
    sums = _sums(column_hashes(pa.chunked_array([keys])).tolist(), len(signs) // 8)
    return float(signs @ sums / np.sqrt(len(signs) * len(keys)))


def _sums(hashes: Sequence[int], size: int) -> NDArray:
    rows = b"".join(hashlib.shake_128(one.to_bytes(8)).digest(size) for one in hashes)
    bits = np.unpackbits(np.frombuffer(rows, np.uint8)).reshape(len(hashes), -1)
    return 2 * bits.sum(0, np.int64) - len(hashes)


def pack_warnings(saved: SavedModel[Saved], split: str, keys: Sequence[str]) -> list[str]:
    """A few pictures cannot be recognised, so the split's name counts too."""
    if not isinstance(first := saved.first, Packed):
        return []
    if first.sketch and evidence(first.sketch, keys) > STANDARD_ERRORS:
        cause = f"many of the pictures of '{split}', so this score"
    elif split in first.manifest.recipe.splits:
        cause = f"a split named '{split}'. If this is that one, the score"
    else:
        return []
    return [
        f"{saved.path} was TRAINED ON {cause} is too high for new pictures. Score it on other "
        "pictures, such as --split test, or score the run that it was made from."
    ]
