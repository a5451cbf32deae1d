"""The files of a store, and its description. docs/formats.md documents the format."""

import json
from typing import Any

import msgspec

from pipeline.encoders.spec import Identity, migrated
from pipeline.errors import PipelineError
from pipeline.store.folder import Folder
from pipeline.system.hashes import json_hash

FORMAT = 3  # 3 has the layout of 2, with encoders and pixel rules that a reader of 2 lacks
MAX_SHARD_ROWS = 256
MAX_SHARD_BYTES = 64 << 20
GROUP, GROUP_COPY = "zarr.json", "layout.json"  # the same content, so that either mends the other
INDEX, RECORDS = "index.parquet", "shards"
WEIGHTS, TEXT = "backbone.safetensors", "text.safetensors"
DERIVED = "derived"  # caches that anyone may add to, and that can always be deleted
MEND = "To mend it, repeat the `pipeline extract`, `import` or `fit` command that made it."
UNREADABLE = (FileNotFoundError, KeyError, TypeError, ValueError, RecursionError, AttributeError)


class Layout(msgspec.Struct, frozen=True):
    """The `pipeline` attribute of the Zarr group."""

    format: int
    identity: Identity
    shard_rows: int
    weights_source: str | None  # where the weights came from; the identity has their hash

    @classmethod
    def new(cls, identity: Identity, weights_source: str | None) -> Layout:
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


def row_bytes(identity: Identity) -> int:
    """The size of one image before compression."""
    values = identity.locations * identity.channels
    return values + 8 * identity.channels if identity.storage == "uint8" else 2 * values


def is_store(store: Folder) -> bool:
    present = store.listing()
    return GROUP in present or (GROUP_COPY in present and INDEX in present)


def holds_features(store: Folder) -> bool:
    """Whether it is a store with a finished shard. Until then, its settings bind nobody."""
    return is_store(store) and any(name.endswith(".parquet") for name in store.listing(RECORDS))


def read_layout(store: Folder) -> Layout:
    return examine_layout(store)[0]


def examine_layout(store: Folder) -> tuple[Layout, list[str]]:
    """The description, from whichever copy is sound, and the names of those that are not."""
    if not is_store(store):
        raise PipelineError(
            f"There is no feature store at {store}. Make one with `pipeline extract --images DIR`, "
            "or name yours with --features."
        )
    main, spare = _parse(store, GROUP), _parse(store, GROUP_COPY)
    if spare and spare.format > 1 and (main is None or main.format == 1):
        return spare, [GROUP]
    if main is None:
        raise PipelineError(
            f"{store}/{GROUP} is damaged, or is not from this pipeline. Restore it from a backup, "
            "or extract into a new --features path."
        )
    return main, [GROUP_COPY] if main.format > 1 and spare is None else []


def _parse(store: Folder, name: str) -> Layout | None:
    try:
        group = json.loads(store.read(name))
        described = group["attributes"]["pipeline"]
        checksum = described.pop("checksum", None)
        changed = checksum is not None and checksum != json_hash(described)
        if described["format"] > FORMAT and name == GROUP:
            raise PipelineError(
                f"{store} has store format {described['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade vqa-pipeline."
                + f" If {GROUP} was changed by accident, copy {GROUP_COPY} over it."
                * changed
            )
        if changed or (group["zarr_format"], group["node_type"]) != (3, "group"):
            return None
        if described["format"] == 1:
            described["identity"] = migrated(described["identity"])
        elif checksum is None:
            return None
        return msgspec.convert(described, Layout)
    except UNREADABLE:
        return None


def write_layout(store: Folder, layout: Layout) -> None:
    import zarr  # readers do without it

    assert layout.format > 1
    described = json.loads(json.dumps(msgspec.to_builtins(layout)))
    attributes = {"pipeline": described | {"checksum": json_hash(described)}}
    zarr.create_group(files := dict[str, Any](), attributes=attributes)
    for name in (GROUP_COPY, GROUP):
        store.write(name, files[GROUP].to_bytes())
