"""The bytes of a shard's file, as Zarr v3's sharding codec lays them out.

Each image is one zstd frame and its CRC-32C. The file ends with every image's offset and length,
and their CRC-32C. Zarr's own readers take a lost chunk for zeros, which look like features.
"""

import threading
from collections.abc import Iterable

import google_crc32c
import numpy as np
import zstandard
from numpy.typing import NDArray

ABSENT = 2**64 - 1
CHECKSUM_BYTES = 4


class DamageError(Exception):
    """These are not the bytes that were written."""


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _checksum(content: bytes) -> bytes:
    return int(google_crc32c.value(content)).to_bytes(CHECKSUM_BYTES, "little")


def _checked(content: bytes) -> bytes:
    body = content[:-CHECKSUM_BYTES]
    if not body or _checksum(body) != content[-CHECKSUM_BYTES:]:
        raise DamageError
    return body


def encode_shard(images: Iterable[NDArray], shard_rows: int) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1)
    spans, pieces, offset = np.full((shard_rows, 2), ABSENT, "<u8"), [], 0
    for position, image in enumerate(images):
        frame = compressor.compress(np.ascontiguousarray(image).data)
        pieces += [frame, _checksum(frame)]
        spans[position] = offset, len(frame) + CHECKSUM_BYTES
        offset += len(frame) + CHECKSUM_BYTES
    index = spans.tobytes()
    return b"".join([*pieces, index, _checksum(index)])


def index_bytes(shard_rows: int) -> int:
    return 16 * shard_rows + CHECKSUM_BYTES


def decode_index(content: bytes) -> NDArray[np.uint64]:
    """(rows, 2): each image's offset and length."""
    return np.frombuffer(_checked(content), "<u8").reshape(-1, 2)


def decode_chunk(content: bytes, target: NDArray) -> None:
    """Decompress straight into the batch, without holding the interpreter's lock."""
    try:
        frame = _codecs.decompressor.stream_reader(_checked(content))
        if frame.readinto(target.data) != target.nbytes or frame.read(1):
            raise DamageError
    except zstandard.ZstdError as error:
        raise DamageError from error
