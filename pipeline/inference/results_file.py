"""Which questions a results file is scored on. It loads torch only if a run must say."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from pipeline.data.options import DataOptions
from pipeline.errors import PipelineError
from pipeline.questions.choices import EARLIER
from pipeline.questions.dataset import DataSet
from pipeline.questions.formats.memory import are_same_rows
from pipeline.questions.table import Split
from pipeline.runs.folder import Run, SavedModel, open_run
from pipeline.scoring.results import (
    match_results,
)
from pipeline.system.console import silenced
from pipeline.system.places import DEFAULT_RUN


def questions_answered(
    results: Path, run: str | os.PathLike[str] | None, split: str | None, options: DataOptions
) -> tuple[DataSet, Split, list[str]]:
    """Where a run held the split out, or left questions out of it, only the run knows it."""
    if run and Path(run).is_file():
        from pipeline.runs.pack import read_pack

        found = options.find(read_pack(Path(run)).first)
        return found, *match_results(results, found.choose(split))
    opened = open_run(Path(run)) if run else _default_run()
    found = _data(opened.first, bool(run), options) if opened else options.find(None)
    try:
        return found, *match_results(results, found.choose(split))
    except PipelineError:
        if opened and (options.skip_missing or _makes_splits(opened.first, found)):
            from pipeline.data.selection import chosen_split

            with suppress(PipelineError):
                found, located, _ = chosen_split(opened, opened.first.open_store(), split, options)
                return found, *match_results(results, located.split)
        raise


def _default_run() -> SavedModel[Run] | None:
    with suppress(PipelineError):
        return open_run(Path(DEFAULT_RUN))
    return None


def _data(run: Run, is_named: bool, options: DataOptions) -> DataSet:
    """A run that --run did not name speaks only for its own files, and where they are in doubt."""
    if is_named and not options.data:
        return options.find(run)
    try:
        found = options.find(run if is_named else None)
    except PipelineError:
        if options.data:
            raise
        return options.find(run)
    pairs = product((path for _, path in run.data), (source.path for source in found.sources))
    is_own = any(ours.samefile(given) or are_same_rows(ours, given) for ours, given in pairs)
    if is_own and not is_named:
        with silenced():
            found = replace(options, data=options.data or found.given).find(run)
    is_stale = found.remembered == EARLIER and not (is_named and is_own)
    return found.read_afresh() if is_stale else found


def _makes_splits(run: Run, data: DataSet) -> bool:
    division = run.manifest.division
    return bool(division.folds or division.skip_missing or data.held_back or not data.has("val"))
