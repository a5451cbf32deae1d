"""Finding the question files of one data set."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, examples, unknown
from pipeline.questions.answer_map_file import read_answer_map
from pipeline.questions.answers import answer_class
from pipeline.questions.choices import EARLIER, READINGS
from pipeline.questions.columns import (
    Columns,
    check_question,
    find_fields,
    found_fields,
    parse_columns,
)
from pipeline.questions.dataset import DataSet, QuestionFile
from pipeline.questions.discovery.candidates import (
    Candidate,
    examine_all,
    listing,
    named_source,
    scan,
    scan_splits,
)
from pipeline.questions.discovery.file_sets import best_set, file_sets, files_by_split
from pipeline.questions.splits import parse_splits, split_in, split_name, split_word
from pipeline.system.console import say

StrPath = str | os.PathLike[str]
Data = StrPath | Sequence[StrPath] | Sequence[tuple[str, Path]] | Mapping[str, Any] | None
SUBFOLDERS = ("data", "questions", "annotations")
MAX_SUBFOLDERS = 100
ASSIGNMENT = re.compile(r"([\w-]+)=(.+)", re.DOTALL)


def find_data(
    data: Data = None,
    also: Iterable[Path] = (),
    columns: str | Mapping[str, object] | None = None,
    answer_keys: str | None = None,
    remembered: str | None = None,
    splits: str | Mapping[str, Any] | None = None,
    answer_map: Any = None,
) -> DataSet:
    """`data` is a folder, any file of the data set, or SPLIT=PATH for each split.

    Without it, the usual places are tried, and then the folders in `also`. Pairs, as in
    `DataSet.given`, are a record of an earlier choice: no file in them is named on its own.
    `remembered` is an earlier `DataSet.answer_keys`, such as a run's: it holds where it fits.
    """
    if answer_keys not in (None, *READINGS):
        raise unknown("--answer-keys", str(answer_keys), READINGS)
    mapping, given = parse_columns(columns), given_paths(data)
    for _, path in given:
        if not path.exists():
            raise PipelineError(f"{path} does not exist. Give --data the folder of your questions.")
    bare = [path for split, path in given if not split]
    forced = [s for split, path in given if split for s in _forced(split, path, mapping)]
    if len(bare) == 1 and bare[0].is_file():
        found = _around(bare[0], mapping)
    elif len(bare) == 1 or not given:
        found = _search(bare[0] if bare else None, also, mapping)
    else:
        found = _several(bare, mapping)
    if forced or len(bare) > 1:
        replaced = {source.split for source in forced}
        files = {source.path.resolve() for source in forced}
        kept = [
            s for s in found.sources if s.split not in replaced and s.path.resolve() not in files
        ]
        used = {source.path.name for source in forced}
        passed = [name for name in found.passed_over if Path(name).name not in used]
        passed += [
            str(s.path) for s in found.sources if s not in kept and s.path.resolve() not in files
        ]
        only = forced[0] if len(given) == 1 else None
        found = DataSet(kept + forced, given=given, passed_over=passed, named=only)
    recorded = isinstance(data, list | tuple) and any(
        isinstance(item, list | tuple) for item in data
    )
    found = replace(found, columns=mapping, named=None if recorded else found.named)
    found.asked_keys, found.remembered = answer_keys, None if answer_keys else remembered
    found.split_values, found.answer_map = parse_splits(splits), read_answer_map(answer_map)
    _check_columns(found)
    if found.split_values:
        _check_splits(found)
    if found.passed_over:
        say(
            f"Reading the data set of {found.anchor}, and passing over "
            f"{examples(found.passed_over, 20)}. To read others, give --data SPLIT=PATH for each."
        )
    return found


def given_paths(data: Any) -> list[tuple[str, Path]]:
    if isinstance(data, Mapping):
        return [
            (split_name(split), Path(path))
            for split, paths in data.items()
            for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
        ]
    pairs = []
    for item in [data] if isinstance(data, str | os.PathLike) else data or ():
        if isinstance(item, str | os.PathLike):
            assigned = not Path(item).exists() and ASSIGNMENT.fullmatch(os.fspath(item))
            # The shell expands no ~ after an equals sign.
            item = (assigned[1], os.path.expanduser(assigned[2])) if assigned else ("", item)  # noqa: PTH111
        pairs.append((split_name(item[0]), Path(item[1])))
    return list(dict.fromkeys(pairs))


def _several(paths: Sequence[Path], columns: Columns) -> DataSet:
    """Here a file stands only for itself, so the val.csv beside a train.csv is passed over."""
    sources = {_place(s.path): s for path in paths for s in _sources(path, columns)}
    found = DataSet(list(sources.values()))
    if named := [s.path for s in found.sources if s.split and s.path in paths]:
        with suppress(PipelineError):  # the user may have named the files to avoid the others
            beside = _around(named[0], columns).sources
            found.passed_over = [str(s.path) for s in beside if _place(s.path) not in sources]
    return found


def _sources(path: Path, columns: Columns) -> list[QuestionFile]:
    """The file; or the files of a folder, if they are one data set or one split's shards."""
    if not path.is_dir():
        return [named_source(path, columns)]
    found = examine_all(listing(path)[0], columns)
    layouts = {(one.source.split, one.source.names, one.problem) for one in found}
    if found and layouts == {("", found[0].source.names, None)}:
        return [one.source for one in found]
    return _chosen([found], [path], columns).sources


def _forced(split: str, path: Path, columns: Columns) -> list[QuestionFile]:
    sources = _sources(path, columns)
    if len({source.split for source in sources}) > 1:
        sources = [source for source in sources if source.split == split]
        if not sources:
            raise PipelineError(f"{path} holds several splits, and no '{split}'. Name the file.")
    return [replace(source, split=split, forced=True) for source in sources]


def _search(data: Path | None, also: Iterable[Path], columns: Columns) -> DataSet:
    root = data or Path()
    places = [[root / "vqa", root], [root / name for name in SUBFOLDERS]]
    if data is None:
        places.append([path.parent if path.suffix == ".parquet" else path for path in also])
    places = [[folder for folder in place if folder.is_dir()] for place in places]
    tiers = [[one for folder in place for one in scan(folder, columns)] for place in places]
    if data is not None and all(one.problem for tier in tiers for one in tier):
        inner = listing(data)[1][:MAX_SUBFOLDERS]  # such as a folder for each language
        tiers.append([one for folder in inner for one in scan(folder, columns)])
    return _chosen(tiers, [folder for place in places for folder in place], columns)


def _chosen(
    tiers: Sequence[Sequence[Candidate]], folders: Sequence[Path], columns: Columns
) -> DataSet:
    """The data set of the first tier that has one."""
    seen: dict[Path, Candidate] = {}
    members: list[Candidate] = []
    for tier in tiers:
        new = [one for one in tier if seen.setdefault(_place(one.source.path), one) is one]
        members = members or best_set(new, columns)
    if members:
        return _data_set(files_by_split(members), seen.values())
    broken = [one for one in seen.values() if one.asks or one.word]
    broken.sort(key=lambda one: (not one.asks, one.source.split != "train"))
    if broken and broken[0].problem:
        raise broken[0].problem
    others = "".join(
        f"\n  {one.source.path}: {found_fields(one.source.names)}"
        for one in list(seen.values())[:5]
        if len(one.source.names) > 1
    )
    raise PipelineError(
        f"No question files in {', '.join(dict.fromkeys(f'{folder}/' for folder in folders))}. "
        "Expected the files of a published data set, or train.csv and val.csv (also JSON, Parquet "
        "or workbooks) with image, question and answer columns. Name their folder with --data, "
        f"and other fields with --columns image=FIELD,question=FIELD,answer=FIELD. For any other "
        f"layout, load it in Python, and pass its rows as data= (see docs/data.md).{others}"
    )


def _around(file: Path, columns: Columns) -> DataSet:
    """The data set that a file belongs to. The file itself wins over a twin in another format."""
    beside = scan(file.parent, columns, file)
    scans = [beside]
    word, pattern = split_word(file.absolute().parent.name)
    if word and split_in(file.name) in ("", split_name(word)):  # each split may have a folder
        above = Path(os.path.normpath(file.parent / ".."))
        alike = [folder for folder in listing(above)[1] if split_word(folder.name)[1] == pattern]
        scans.insert(0, scan_splits(above, alike, columns) if len(alike) > 1 else [])
    for found in scans:
        for members in file_sets(found):
            own = next((one for one in members if _is(file, one.source)), None)
            spread = len({one.source.path.parent for one in members}) > 1
            if own and own.problem is None and (found is beside or spread):
                data = _data_set(files_by_split(members, own), found)
                named = next(source for source in data.sources if source.path == own.source.path)
                return replace(data, named=named, given=[("", file)])
    source = named_source(file, columns)
    return replace(_data_set([source], beside), named=source)


def _place(path: Path) -> Path:
    """The file itself may be a link to a nameless blob, as in Hugging Face's cache."""
    return path.parent.resolve() / path.name


def _is(file: Path, source: QuestionFile) -> bool:
    paths = filter(None, (source.path, source.annotations))
    return any(path.name == file.name and path.samefile(file) for path in paths)


def _data_set(sources: list[QuestionFile], seen: Iterable[Candidate]) -> DataSet:
    data = DataSet(sources)
    used = {source.path for source in sources}
    passed = [one.source.path for one in seen if one.asks and one.source.path not in used]
    home = data.anchor.parent
    data.passed_over = [path.name if path.parent == home else str(path) for path in passed]
    data.given = [("", data.anchor)]
    # A lone train/metadata.csv has its split from a folder that naming the file would not show.
    by_folder = any(s.split and s.kind == "table" and not split_in(s.path.name) for s in sources)
    if by_folder and len({path.parent for path in used}) == 1:
        data.given = [(source.split, source.path) for source in sources]
    return data


def _check_splits(data: DataSet) -> None:
    has = {answer_class(c): c for source in data.sources for c in data.split_cells(source) if c}
    if not has:
        raise PipelineError(
            f"--splits names values of the split column, and {data.anchor} has none. Name it with "
            f"--columns split=FIELD. {found_fields(data.sources[0].names)} To make a split of "
            "whole files, give --data SPLIT=PATH for each."
        )
    if odd := [value for value in data.split_values if value not in has]:
        raise PipelineError(
            f"--splits names '{odd[0]}', and the split column has: {examples(has.values(), 20)}."
        )
    if others := [cell for value, cell in has.items() if value not in data.split_values]:
        say(f"Values that --splits does not name are splits of their own: {examples(others)}.")


def _check_columns(data: DataSet) -> None:
    """A test file may lack the answers, but some file must have each field that was named."""
    for source in data.sources if data.remembered != EARLIER else ():
        check_question(source.path, source.names, data.columns)
    filled = {role for source in data.sources for role in find_fields(source.names, data.columns)}
    joined = any(source.annotations for source in data.sources)
    for role, name in data.columns.items():
        if name and role not in filled and not (joined and role != "group"):
            raise PipelineError(
                f"--columns gives {role}={name}, and {data.anchor} has no such field. "
                + found_fields(dict.fromkeys(n for source in data.sources for n in source.names))
            )
