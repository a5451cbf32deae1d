"""What a store takes from a sample of the user's own images: int8's scales, and the deep range."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from msgspec import structs

from pipeline.encoders.encoder import resnet
from pipeline.encoders.resnet.int8 import calibrate
from pipeline.encoders.spec import PIXEL_RULES, Extraction, Range, range_text
from pipeline.errors import PipelineError, examples
from pipeline.pictures.depth import fits, range_for, span_of
from pipeline.pictures.images import BadImageError, deep_values, pixels_of
from pipeline.pictures.listing import Listing
from pipeline.pictures.sources import Reader, Source
from pipeline.store.scan import Scanned, identify
from pipeline.store.writer import StoreWriter
from pipeline.system.console import say
from pipeline.system.files import printable
from pipeline.system.tensors import Tensors

INT8_SAMPLE, RANGE_SAMPLE = 32, 100


def calibration_for(found: Listing, spec: Extraction, weights: Tensors) -> tuple[float, ...]:
    files = list(found.files.items())
    random.Random(0).shuffle(files)
    pixels = list(_sample(files, INT8_SAMPLE, lambda content: pixels_of(content, spec)).values())
    if not pixels:
        raise PipelineError(
            f"No image under {printable(found.folder)} can be decoded to calibrate int8 on."
        )
    say(f"Calibrating int8 on {len(pixels)} of the images.")
    return calibrate(resnet(spec, weights), torch.from_numpy(np.stack(pixels)))


def record_pixel_settings(
    spec: Extraction, files: Mapping[str, Source], new: Mapping[str, Scanned], writer: StoreWriter
) -> Extraction:
    """Record the range that was asked for, or else choose one when the first deep pictures come."""
    recorded = writer.layout.identity
    assert isinstance(recorded, Extraction)
    if spec.pixel_rules == 1:
        return spec
    traits = [one.traits for one in new.values()]
    if surplus := [name for name, one in new.items() if one.traits.surplus]:
        say(f"Only the first three channels are used of {examples(surplus, 3)}.")
    window = spec.window or ("file" if any(one.windowed for one in traits) else None)
    ranged = window == "range"
    deep = {n: one for n, one in new.items() if one.traits.deep or (ranged and one.traits.windowed)}
    spans = _spans(files, deep, spec.pixel_rules)
    whole = spec.range or (range_for(list(spans.values())) if spans else None)
    settled = structs.replace(
        recorded,
        range=whole,
        window=window,
        managed=recorded.managed or any(one.managed for one in traits),
        needs_rules_3=recorded.needs_rules_3 or any(one.needs_rules_3 for one in traits),
    )
    if settled != recorded:
        writer.amend(settled)
    if whole and spans:
        say(
            f"{len(deep):,} images have more than 8 bits a value. In this store, black and white "
            f"are --range {range_text(whole)}."
        )
        if unfit := [name for name, span in spans.items() if not fits(span, whole)]:
            own = range_text(range_for([spans[name] for name in unfit]))
            say(
                f"Warning: that range leaves little contrast in {len(unfit)} of the {len(spans)} "
                f"looked at ({examples(unfit, 3)}), which would need --range {own}. Give a "
                "--range that suits all; with `extract`, into a new --features path."
            )
    return structs.replace(spec, range=whole, window=window)


def range_of(files: Mapping[str, Source]) -> Range | None:
    """What a new store of just these pictures would choose. It reads them all."""
    deep = {name: one for name, one in identify(files, {})[0].items() if one.traits.deep}
    spans = _spans(files, deep, PIXEL_RULES)
    return range_for(list(spans.values())) if spans else None


def _spans(
    files: Mapping[str, Source], deep: Mapping[str, Scanned], rules: int
) -> dict[str, Range | None]:
    names = {one.key: name for name, one in deep.items()}  # so that content chooses the sample
    ordered = [(names[key], files[names[key]]) for key in sorted(names)]
    return _sample(ordered, RANGE_SAMPLE, lambda content: span_of(deep_values(content, rules)))


def _sample[Result](
    files: Sequence[tuple[str, Source]], count: int, use: Callable[[bytes], Result]
) -> dict[str, Result]:
    """By name, from the first pictures that can be used. Extraction reports the others."""
    results, reader, waiting = dict[str, Result](), Reader(), iter(files)
    while some := list(islice(waiting, count - len(results))):
        for name, source in sorted(some, key=lambda pair: pair[1]):  # a table's in order
            with suppress(BadImageError):
                results[name] = use(reader.read(source))
    return results
