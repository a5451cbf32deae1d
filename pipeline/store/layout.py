"""The files of a store, and its description. docs/store.md documents the format."""

import json
from typing import Any

import msgspec
import tensorstore

from pipeline.encoders.spec import Identity
from pipeline.errors import PipelineError
from pipeline.store.folder import Folder

FORMAT = 1
MAX_SHARD_ROWS = 256
MAX_SHARD_BYTES = 64 << 20
GROUP, WEIGHTS, INDEX, RECORDS = "zarr.json", "backbone.safetensors", "index.parquet", "shards"
MEND = "Run the `pipeline extract` or `pipeline import` command that made it again to mend it."


class Layout(msgspec.Struct, frozen=True):
    """The `pipeline` attribute of the Zarr group. It never changes."""

    format: int
    identity: Identity
    shard_rows: int
    weights_source: str | None  # where the weights came from; the identity has their hash

    @classmethod
    def new(cls, identity: Identity, weights_source: str | None) -> "Layout":
        rows = min(MAX_SHARD_ROWS, max(1, MAX_SHARD_BYTES // row_bytes(identity)))
        return cls(FORMAT, identity, rows, weights_source)

    @property
    def arrays(self) -> dict[str, tuple[str, tuple[int, int]]]:
        """Each array's type, and the shape of one image in it."""
        identity = self.identity
        arrays: dict[str, tuple[str, tuple[int, int]]] = {
            "features": (identity.storage, (identity.locations, identity.channels))
        }
        if identity.storage == "uint8":
            arrays["ranges"] = ("float32", (2, identity.channels))
        return arrays

    def shard_files(self, shard: int) -> list[str]:
        return [f"{name}/c.{shard}.0.0" for name in self.arrays]

    def metadata(self, array: str, rows: int) -> dict[str, Any]:
        """An array's zarr.json."""
        dtype, shape = self.arrays[array]
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        zstd = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
        checksum = {"name": "crc32c"}
        sharding = {
            "chunk_shape": [1, *shape],
            "codecs": [plain, zstd, checksum],
            "index_codecs": [plain, checksum],
            "index_location": "end",
        }
        grid = {"chunk_shape": [self.shard_rows, *shape]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *shape],
            "data_type": dtype,
            "fill_value": 0,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def open_array(self, kvstore: dict[str, Any], array: str, rows: int) -> Any:
        """Open from this description, so that a writer growing the array disturbs no reader."""
        spec = {
            "driver": "zarr3",
            "kvstore": kvstore,
            "metadata": self.metadata(array, rows),
            # Zarr reads a lost chunk as zeros, which look like features. Store all; refuse holes.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        return tensorstore.open(spec, open=True, assume_metadata=True).result()


def row_bytes(identity: Identity) -> int:
    """The size of one image before compression."""
    values = identity.locations * identity.channels
    return values + 8 * identity.channels if identity.storage == "uint8" else 2 * values


def is_store(store: Folder) -> bool:
    return GROUP in store.sizes()


def read_layout(store: Folder) -> Layout:
    if not is_store(store):
        raise PipelineError(
            f"There is no feature store at {store}. Make one with `pipeline extract --images DIR`, "
            "or name yours with --features."
        )
    try:
        described = json.loads(store.read(GROUP))["attributes"]["pipeline"]
        if described["format"] > FORMAT:
            raise PipelineError(
                f"{store} has store format {described['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade vqa-pipeline."
            )
        return msgspec.convert(described, Layout)
    except (ValueError, KeyError, TypeError) as error:
        raise PipelineError(
            f"{store}/{GROUP} is damaged, or is not from this pipeline ({error}). "
            "Restore it, or choose another --features path."
        ) from error


def write_layout(store: Folder, layout: Layout) -> None:
    attributes = {"pipeline": msgspec.to_builtins(layout)}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    store.write(GROUP, json.dumps(group, indent=2).encode())
