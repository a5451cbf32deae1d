"""Opening a run's store. A run of `fit` has its own list of pictures, which a store only serves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError, StoreNeededError, examples
from pipeline.runs.folder import CANDIDATES, REFIT, Run
from pipeline.store.catalogue import read_index, write_index
from pipeline.store.folder import open_folder
from pipeline.store.layout import INDEX, is_store
from pipeline.store.origins import Entry
from pipeline.store.reader import FeatureStore
from pipeline.system.shell import quoted


class FittedStore(FeatureStore):
    """A store under the names of the pictures that `fit` was given, and no others."""

    def changed_error(self, problem: str, stale: Sequence[str]) -> PipelineError:
        return StoreNeededError(
            f"{problem} since the run was fitted: {examples(stale)}. If it was trained or "
            "validated on them, fit another --run; else repeat its `pipeline fit` command."
        )

    def why_lacking(self) -> str:
        return (
            "`fit` could not read them, or the store has lost them. Replace any that are damaged, "
            "and repeat the run's `pipeline fit` command."
        )


def fitted_pictures(run: Path) -> dict[str, Entry] | None:
    """None for a run that is not of `fit`, or is of a release that kept no list."""
    if not (file := run / INDEX).exists():
        return None
    if (index := read_index(open_folder(run))) is None:
        raise PipelineError(f"{file} is damaged. {REFIT}")
    return index


def keep_pictures(run: Path, index: Mapping[str, Entry]) -> None:
    write_index(open_folder(run), index)


def own_store(run: Run) -> FeatureStore:
    home, has = run.path.absolute(), run.manifest
    is_candidate = home.parent.name == CANDIDATES
    if isinstance(has.identity, Extraction) and not is_store(open_folder(run.store)):
        again = quoted("--like", run.path, "--features", run.store)
        mend = REFIT if is_candidate else f"Run `pipeline extract --images DIR {again}`."
        if is_candidate or has.model.image:
            raise StoreNeededError(f"There is no feature store at {run.store}. {mend}")
    index = fitted_pictures(home.parents[1]) if is_candidate else None
    return FeatureStore(run.store) if index is None else FittedStore(run.store, index=index)
