"""The stores that spare `fit` its computing: which one serves, and filling it.

A store lies beside the run, so that other runs share it. It never decides which pictures a run has.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pipeline.data.pictures import Folders
from pipeline.encoders.defaults import BLIP, DEFAULT_SOURCES
from pipeline.encoders.spec import Extraction, mismatch, range_text
from pipeline.errors import OtherStoreError, PipelineError, differences
from pipeline.extraction.api import extract
from pipeline.extraction.calibration import range_of
from pipeline.extraction.cost import Cost, cost_of
from pipeline.extraction.plan import made_with
from pipeline.pictures.listing import Failure
from pipeline.pictures.spec import PIXEL_RULES, Range
from pipeline.runs.folder import BACKBONE, TEXT, Run
from pipeline.runs.stores import FittedStore
from pipeline.store.catalogue import read_index
from pipeline.store.folder import open_folder
from pipeline.store.layout import is_store
from pipeline.store.origins import Entry
from pipeline.store.scan import identify
from pipeline.system.console import say
from pipeline.system.files import printable
from pipeline.system.hashes import json_hash


@dataclass
class Encoding:
    """One encoder's part in a run. What is None, `earlier` supplies, or else the default."""

    family: str  # whose place it takes
    weights: str | None
    precision: str | None
    range: Range | None
    run: Path
    earlier: Run | None  # a candidate that was trained on it
    pictures: Folders
    _like: Path | None = None  # a candidate that holds the encoder, which then needs no download

    def __post_init__(self) -> None:
        self.precision = None if self.precision == "auto" else self.precision
        if (has := self._trained_on) is None:
            return
        asked = {"precision": self.precision, "range": self.range and range_text(self.range)}
        kept = {"precision": has.precision, "range": has.range and range_text(has.range)}
        asked = {key: value for key, value in asked.items() if value and kept[key]}
        if "int8" not in (self.precision, has.precision):  # each device has its own rounding
            asked.pop("precision", None)
        if changed := differences(kept, kept | asked):
            raise self._other_encoder(changed)
        assert self.earlier is not None
        if self.weights is None and _holds_encoder(self.earlier):
            self._like = self.earlier.path
        if self.weights is None and has.weights_source != DEFAULT_SOURCES[self.family]:
            self.weights = has.weights_source
        self.precision = self.precision or has.precision
        self.range = self.range or (has.range if has.window == "range" else None)

    @property
    def _trained_on(self) -> Extraction | None:
        identity = self.earlier and self.earlier.manifest.identity
        return identity if isinstance(identity, Extraction) else None

    @property
    def pixel_rules(self) -> int:
        return self._trained_on.pixel_rules if self._trained_on else PIXEL_RULES

    def _other_encoder(self, refusal: str) -> PipelineError:
        """With the differences that a refusal lists, but not its advice, which is for `extract`."""
        changed = "".join(f"{line}\n" for line in refusal.splitlines() if line.startswith("  "))
        return PipelineError(
            f"The run {self.run} was fitted with other weights or settings for its encoder:\n"
            f"{changed}Leave out the options that differ, or choose another --run."
        )

    def _names(self) -> Iterator[str]:
        if self.earlier is not None and is_store(open_folder(self.earlier.store)):
            yield self.earlier.store
        name, usual = self.family, str(self.run.parent / f"{self.family}.zarr")
        made = made_with(open_folder(usual)) if self.weights else None
        if made and made.weights_source == self.weights:  # as an earlier release's default is
            yield usual
        name += "" if self.weights is None else f"-{json_hash(printable(self.weights))[:8]}"
        name += "-int8" * (self.precision == "int8")
        yield str(self.run.parent / f"{name}.zarr")
        yield from (str(self.run.parent / f"{name}-{n}.zarr") for n in itertools.count(2))

    def paths(self) -> Iterator[str]:
        """The stores that may serve, best first. Sooner or later one is still to be made."""
        return filter(self._serves, self._names())

    def _serves(self, path: str) -> bool:
        """Whether it holds the features that a new store would."""
        made = made_with(open_folder(path))
        if made is None:
            return True
        if self._trained_on is not None:
            # A run can be scored on either, but `extract` adds to neither as the other.
            alike = (made.precision == "int8") == (self._trained_on.precision == "int8")
            return alike and not mismatch(self._trained_on, made)
        if self.weights is None and made.weights_source != DEFAULT_SOURCES[self.family]:
            return False  # an earlier release's default
        if self.precision not in (None, made.precision):
            return False
        if self.range or made.window == "range":
            return made.range == self.range
        if made.pixel_rules < PIXEL_RULES:
            seen = identify(self.pictures.files, {})[0].values()
            if any(one.traits.needs_rules_3 for one in seen):
                return False
        return made.range is None or self._own_range in (None, made.range)

    @cached_property
    def _own_range(self) -> Range | None:
        return range_of(self.pictures.files)

    def known(self) -> Mapping[str, Entry]:
        """What a store says of the files that it has read, which spares reading them again."""
        made = made_with(store := open_folder(next(self._names())))
        is_current = made and (self.earlier or made.pixel_rules == PIXEL_RULES)
        return (read_index(store) if is_current else None) or {}

    def stored(self) -> int:
        """How many of the pictures have features already."""
        with suppress(PipelineError):
            return len(FittedStore(next(self.paths()), index=self.pictures.index))
        return 0

    def fill(self, device: torch.device) -> FittedStore:
        """A picture that cannot be read stops the training only if a question asks about it."""
        for path in self.paths():
            existed = made_with(open_folder(path)) is not None
            try:
                self._extract(path, device)
            except OtherStoreError as error:
                if not existed:
                    raise
                if self.earlier is not None:  # the store has the run's settings, and these differ
                    raise self._other_encoder(str(error)) from None
                continue
            say(f"The features are in {path}.")
            store, has = FittedStore(path, index=self.pictures.index), self._trained_on
            if has is not None and (changed := mismatch(has, store.identity)):
                raise self._other_encoder(changed)
            return store
        raise AssertionError("`paths` has no end")

    def cost(self) -> Cost:
        return cost_of(next(self.paths()), self._backbone, self.weights, self._like)

    @property
    def _backbone(self) -> str | None:
        return self.family if self.weights is None or self.family == BLIP else None

    def _extract(self, path: str, device: torch.device) -> None:
        options: dict[str, Any] = {"backbone": self._backbone, "weights": self.weights}
        options |= {"precision": self.precision, "range": self.range}
        if self._like is not None:
            options = {"like": self._like}
        done = extract(self.pictures.listing(), path, device=str(device), **options)
        self.pictures.reject([Failure(**one) for one in done["failed"]])


def _holds_encoder(run: Run) -> bool:
    with suppress(PipelineError):
        has_text = not run.manifest.priors or run.tensors(TEXT)[0]
        return bool(run.tensors(BACKBONE)[0] and has_text)
    return False
