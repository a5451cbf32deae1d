"""Whether two samples of features came from one network, judged from a short sketch of each.

Every network has channels that run high on all pictures, and no two networks have the same ones.
And one network gives one picture the same features, wherever two samples share a name.
"""

import base64
import hashlib
from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

CHANNELS, NAMES, SIGNS = 256, 16, 64


class _Sketch(msgspec.Struct, array_like=True):
    count: int
    mean: float  # of all values
    spread: float
    profile: bytes  # float16: the channels' means, less `mean`, in units of `spread`
    noise: float  # the variance that `profile` owes to the choice of pictures
    signs: dict[str, bytes]  # for a few names, on which side of some planes the profile lies


def sketch(samples: Iterable[tuple[str, NDArray]]) -> str | None:
    """From names and their (locations, channels) features. None if none is finite."""
    profiles, means, squares = {}, [], []
    for name, features in samples:
        values = features[:, :: -(-features.shape[1] // CHANNELS)].astype(np.float64)
        if values.size and np.isfinite(values).all():
            means.append(values.mean())
            squares.append(np.square(values).mean())
            profiles[_digest(name, 6).hex()] = values.mean(0) - means[-1]
    if not profiles:
        return None
    mean = float(np.mean(means))
    spread = float(np.sqrt(max(np.mean(squares) - mean**2, 1e-30)))
    rows = np.stack(list(profiles.values())) / spread
    noise = float(rows.var(0).mean() / max(1, len(rows) - 1))
    # From a hash, since NumPy's random numbers may change between its versions.
    planes = np.frombuffer(_digest("planes", SIGNS * rows.shape[1]), np.int8).reshape(SIGNS, -1)
    signs = {k: np.packbits(planes @ profiles[k] > 0).tobytes() for k in sorted(profiles)[:NAMES]}
    made = _Sketch(len(rows), mean, spread, rows.mean(0).astype("<f2").tobytes(), noise, signs)
    return base64.b64encode(msgspec.msgpack.encode(made)).decode()


def _digest(text: str, length: int) -> bytes:
    return hashlib.shake_128(text.encode()).digest(length)


def unlike(first: str | None, second: str | None) -> str | None:
    """The evidence that two sketches are of different networks, if there is any."""
    if first is None or second is None or first == second:
        return None
    a, b = (msgspec.msgpack.decode(base64.b64decode(s), type=_Sketch) for s in (first, second))
    if shared := a.signs.keys() & b.signs.keys():
        flips = [
            (int.from_bytes(a.signs[k]) ^ int.from_bytes(b.signs[k])).bit_count() for k in shared
        ]
        if np.median(flips) > SIGNS / 5:
            return "images of the same name have other features"
    if min(a.count, b.count) < 2:  # one picture may be anything
        return None
    small, large = sorted((a.spread, b.spread))
    if large > 2.5 * small or abs(a.mean - b.mean) > 0.75 * large:
        return "their values are on another scale"
    return "other channels are active" if _other_channels(a, b) else None


def _other_channels(a: _Sketch, b: _Sketch) -> bool:
    """Whether the profiles differ by more than chance, and by more than other subjects explain."""
    ours, theirs = (np.frombuffer(one.profile, "<f2").astype(np.float64) for one in (a, b))
    fewest = min(a.count, b.count)
    if len(ours) != len(theirs) or fewest < 3:
        return False
    noise = a.noise + b.noise
    chance = noise * np.exp(4 * np.sqrt(2 / len(ours) * fewest / (fewest - 1)))
    distance = np.square(ours - theirs).mean()
    # Unrelated profiles are as far apart as they are long; those of one network, a fraction of it.
    length = np.square(ours).mean() + np.square(theirs).mean()
    return bool(distance > chance and distance - noise > 0.55 * (length - noise))
