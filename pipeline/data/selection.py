"""Which questions a run is to be scored on: its own, or another file's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from pipeline.data import provenance
from pipeline.data.options import DataOptions
from pipeline.data.pictures import Folders, Pictures
from pipeline.data.splits import FOLD, Located, Splits
from pipeline.errors import MissingPicturesError, PipelineError
from pipeline.questions.choices import EARLIER
from pipeline.questions.dataset import DataSet
from pipeline.questions.formats.memory import are_same_rows
from pipeline.questions.matching import is_other_file
from pipeline.runs.folder import Run, SavedModel
from pipeline.runs.manifest import Link
from pipeline.system.console import say, silenced


def chosen_split(
    run: SavedModel[Run], store: Pictures, split: str | None, options: DataOptions
) -> tuple[DataSet, Located, bool]:
    """The data set, the split, and whether they are the run's own."""
    manifest, data = run.first.manifest, options.data
    found = options.find(run.first, store.folders())
    skip_missing = options.skip_missing or manifest.division.skip_missing
    if data and not _is_own(run, store, found):
        if found.remembered == EARLIER:  # only its own tables are read as they then were
            found = found.read_afresh()
        located = Located.find(found.choose(split), store, skip_missing)
        if not isinstance(store, Folders):
            _check_no_namesakes(store, located)
        return found, located, False
    division = replace(manifest.division, skip_missing=skip_missing)
    splits = Splits(found, store, manifest.recipe.splits, division)
    if not data and _has_moved(run):
        _check_same_project(run, splits)
    # The file that it was trained on stands for the whole data set, as it did for `train`.
    if split is None and data and found.named:
        held = [name for name in found.splits if found.named in found.files(name)]
        split = held[0] if len(held) == 1 and held[0] not in splits.trained_names else None
    located = splits.read(split or (FOLD if division.folds else "val"))
    if splits.is_held_out(located.split.name):
        _check_same_pictures(run, splits, located)
    return found, located, True


def _check_no_namesakes(store: Pictures, located: Located) -> None:
    """A new batch may use the names of the stored pictures again, for its own."""
    images = located.images
    rows = np.unique(images.of_question, return_index=True)[1]
    asked = located.table.select(["file", "image"]).take(rows).to_pylist()
    for row, number in zip(asked, images.of_question[rows], strict=True):
        stored = Path(store.index[name := images.names[number]].origin, name)
        for folder in ("", "images"):
            own = Path(located.split.homes[row["file"]], folder, row["image"])
            if is_other_file(stored, own):
                problem = f"{own} is not the picture that {store.path} has under that name."
                raise MissingPicturesError(problem, "Name their folder with --images DIR", False)


def _check_same_pictures(run: SavedModel[Run], splits: Splits[Any], held: Located) -> None:
    """Holding out goes by content, so a changed copy of a training picture may be dealt into it."""
    seen = provenance.trained_on(run)
    if lost := provenance.lost_images(seen, splits.dealt_keys):
        raise PipelineError(
            f"{run.path} held '{held.split.name}' out of its training table by the pictures' "
            f"content, and {lost:,} of the pictures that it was trained on have changed or gone, "
            "so that split cannot be made again. Use the original table and pictures, name a file "
            "of other questions with --data, or train another --run."
        )


def _is_own(run: SavedModel[Run], store: Pictures, found: DataSet) -> bool:
    """Whether it has the files that the run was trained on, wherever they now lie."""
    if run.first.data and not _has_moved(run):
        with suppress(PipelineError), silenced():
            own = DataOptions().find(run.first, store.folders())
            first = min(own.sources, key=lambda source: source.path != own.anchor)
            return all(
                any(
                    s.path.samefile(ours.path) or are_same_rows(ours.path, s.path)
                    for s in found.sources
                )
                for ours in own.sources
                if ours.split in (first.split, "")
            )
    manifest = run.first.manifest
    with suppress(PipelineError), silenced():
        splits = Splits(found, store, manifest.recipe.splits, manifest.division)
        return splits.digest() == manifest.data_hash
    return False


def _has_moved(run: SavedModel[Run]) -> bool:
    links = [link for _, link in run.first.manifest.data] + [run.first.manifest.store]
    return not run.first.data or any(
        link.has_moved(run.first.path) for link in links if isinstance(link, Link)
    )


def _same_training(run: SavedModel[Run], splits: Splits[Any]) -> bool | None:
    """Whether the run knows most of the training questions. None if there are none to look at."""
    lenient = replace(splits.division, skip_missing=True)
    with suppress(PipelineError), silenced():
        training = Splits(
            splits.data, splits.store, run.first.manifest.recipe.splits, lenient
        ).training
        seen = provenance.trained_on(run)
        known = provenance.overlap(seen, training.table, training.images).questions
        return 2 * known > len(training.split)
    return None


def _check_same_project(run: SavedModel[Run], splits: Splits[Any]) -> None:
    anchor, same = splits.data.anchor, _same_training(run, splits)
    if same is None:
        say(f"{run.path} has moved, and is scored on the questions found at {anchor}.")
    elif not same:
        raise PipelineError(
            f"{run.path} has moved, and the data beside it, {anchor}, is not what it was trained "
            f"on ({run.first.manifest.data[0][1].absolute}). Say which to score on with "
            "--data, and name its store with --features."
        )
