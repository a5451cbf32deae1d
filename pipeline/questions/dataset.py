"""A data set: the files of its splits, and a validation split made where it has none."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.errors import PipelineError
from pipeline.questions.official import read_gqa, read_vqa
from pipeline.questions.plain import read_plain
from pipeline.questions.table import Split, distinct
from pipeline.system.console import say

UNSPLIT = ""
VALIDATION_SHARE = 0.1
SPLIT_SEED = 0  # not the run's seed: runs with different seeds must be scored on the same images
SPELLINGS = {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "testing": "test",
    "testdev": "test-dev",
}


def split_name(text: str) -> str:
    """`Validation`, `val2014` and `val` are one split."""
    name = re.sub(r"(?<=[a-z])20\d\d$", "", text.strip().lower().replace("_", "-"))
    return SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Source:
    kind: str
    path: Path
    annotations: Path | None = None

    def read(self) -> pa.Table:
        if self.kind == "vqa":
            return read_vqa(self.path, self.annotations)
        if self.kind == "gqa":
            return read_gqa(self.path)
        return read_plain(self.path, id_is_image=self.kind == "vizwiz")


@dataclass
class DataSet:
    sources: dict[str, Source]  # by split
    _read: dict[str, Split] = field(default_factory=dict)

    @property
    def anchor(self) -> Path:
        """One of the files. Passed as --data, it selects this data set among others."""
        return (self.sources.get("train") or self.sources[min(self.sources)]).path

    def has(self, name: str) -> bool:
        name = split_name(name)
        if name not in self.sources or name == "train":
            self._divide()
        return name in self.sources or name in self._read

    def read(self, name: str) -> Split:
        if not self.has(name):
            known = ", ".join(sorted({*self.sources, *self._read} - {UNSPLIT}))
            raise PipelineError(
                f"The data at {self.anchor} has no split '{name}'. It has: {known}. Name one of "
                "those (--split to score, --set splits=NAME to train), or use another --data."
            )
        name = split_name(name)
        if name not in self._read:
            self._read[name] = Split(name, self.sources[name].kind, self.sources[name].read())
        return self._read[name]

    def _divide(self) -> None:
        """Make train and val out of one table, unless the files already give both."""
        source = self.sources.get(UNSPLIT) or self.sources.get("train")
        if source is None or "val" in self.sources or "train" in self._read:
            return
        table = source.read()
        parts = {"train": table}
        labels, label_of = distinct(table["split"])
        if UNSPLIT in self.sources and any(labels):
            if not all(labels):
                raise PipelineError(f"{source.path}: some rows have an empty split. Fill them in.")
            names = np.array([split_name(label) for label in labels])
            parts = {str(name): table.filter((names == name)[label_of]) for name in set(names)}
        if "train" in parts and "val" not in parts:
            parts |= _hold_out(parts["train"], source.path)
        self._read |= {name: Split(name, source.kind, part) for name, part in parts.items()}


def _hold_out(table: pa.Table, path: Path) -> dict[str, pa.Table]:
    """Split by image, in a way that the order of the rows does not change."""
    names, name_of = distinct(table["image"])
    # `a.jpg` and `A` may be one picture, and must fall on one side.
    images = [re.sub(r"\.[a-z]{3,4}$", "", name.lower().replace("\\", "/")) for name in names]
    order = sorted(set(images), key=lambda i: hashlib.sha256(f"{SPLIT_SEED}:{i}".encode()).digest())
    if len(order) < 2:
        return {}
    held = set(order[: max(1, round(VALIDATION_SHARE * len(order)))])
    in_val = np.array([image in held for image in images])[name_of]
    say(
        f"{path} has no val split, so it is split by image (seed {SPLIT_SEED}): {len(held):,} of "
        f"{len(order):,} images, with {int(in_val.sum()):,} questions, are held out as val."
    )
    return {"train": table.filter(~in_val), "val": table.filter(in_val)}
