"""The options that say which questions. What they leave out, a run or a pack remembers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.columns import Columns, find_fields
from pipeline.questions.dataset import DataSet
from pipeline.questions.discovery.search import find_data, given_paths
from pipeline.questions.formats.records import peek
from pipeline.runs.folder import Saved
from pipeline.system.console import silenced


@dataclass(frozen=True)
class DataOptions:
    data: Any = None
    columns: str | Mapping[str, str] | None = None
    skip_missing: bool = False
    answer_keys: str | None = None
    splits: str | Mapping[str, Any] | None = None
    answer_map: Any = None

    def find(self, run: Saved | None, folders: Iterable[Path] = ()) -> DataSet:
        """The one way in which training, `eval`, `report` and `predict` find their questions."""
        has, folders, errors = run and run.manifest, list(folders), list[PipelineError]()
        data = self.data or (_own_data(run) if run else None)
        given: dict[str, Any] = {
            "answer_keys": self.answer_keys,
            "remembered": has and has.answer_keys,
            "splits": self.splits,
            "answer_map": self.answer_map or (has and has.answer_map),
        }
        for columns in _likely_columns(run, data) if run and not self.columns else [self.columns]:
            try:
                found = find_data(data, folders, columns, **given)
            except PipelineError as error:
                errors.append(error)
            else:
                if not run:
                    return found
                return replace(
                    found,
                    split_values=found.split_values or run.manifest.split_values,
                    batches=[path for _, path in _own_data(run) if path.is_file()],
                )
        raise errors[0]


def is_own_file(run: Saved, path: Path) -> bool:
    """Whether it is of the data set that the run was trained on."""
    with suppress(PipelineError), silenced():
        sources = DataOptions().find(run).sources if _own_data(run) else []
        return any(source.path.samefile(path) for source in sources)
    return False


def _own_data(run: Saved) -> list[tuple[str, Path]]:
    return getattr(run, "data", [])  # a pack has none


def _likely_columns(run: Saved, data: Any) -> Iterator[Columns]:
    """The run's own, as far as a new file has them. Positions give way to its header."""
    kept = run.manifest.columns
    named = {role: name for role, name in kept.items() if not name[:1].isdecimal()}
    files = [path for _, path in given_paths(data) if path.is_file()]
    names: Iterable[str] = ()
    if kept and files and data != _own_data(run):
        with suppress(PipelineError):
            names = peek(files[0], kept).columns
    has_header = find_fields(names, named).keys() >= {"image", "question"}
    if named != kept and has_header and not is_own_file(run, files[0]):
        kept = named
    yield kept
    has = find_fields(names, kept)
    if (fitting := {role: name for role, name in kept.items() if role in has or not name}) != kept:
        yield fitting
