"""Which files of a folder are one data set, and which data set is meant where there are several."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pipeline.errors import PipelineError, examples
from pipeline.questions.columns import Columns, find_fields
from pipeline.questions.dataset import QuestionFile
from pipeline.questions.discovery.candidates import Candidate
from pipeline.questions.formats.files import extension
from pipeline.questions.formats.records import WORKBOOKS
from pipeline.questions.splits import LOOSE

FileSet = list[Candidate]
SPARE_FORMATS = (*WORKBOOKS, ".txt")  # beside a twin, these are what it was exported from


def file_sets(found: Iterable[Candidate]) -> list[FileSet]:
    """A split that cannot be read stays in its set, so that its fault is not passed over."""
    sets: dict[tuple[object, ...], FileSet] = {}
    for one in found:
        sets.setdefault(one.set_key, []).append(one)
    kept = []
    for members in sets.values():
        sound = [one for one in members if one.problem is None]
        splits = {one.source.split for one in sound}
        formats = {extension(one.source.path) for one in sound}
        broken = [
            one
            for one in members
            if one.source.split not in splits
            and (one.asks or (extension(one.source.path) in formats and one.word not in LOOSE))
        ]
        if sound:
            kept.append(sound + broken)
    return kept


def best_set(found: Iterable[Candidate], columns: Columns) -> FileSet:
    sets = [f for f in file_sets(found) if "multiplechoice_" not in f[0].source.path.name.lower()]
    if not sets:
        return []
    ranks = [_rank(members, columns) for members in sets]
    best = [members for members, rank in zip(sets, ranks, strict=True) if rank == min(ranks)]
    if len(best) == 1 and _splits(best[0]) & {"train", "val"} == {"train"}:
        # A val split under another name may well be this set's, and must not give way to a tenth.
        best += [f for f in sets if _splits(f) & {"train", "val"} == {"val"}]
    if len(best) > 1:
        listed = "".join(f"\n  {_paths(members)}" for members in best)
        raise PipelineError(
            f"Found {len(best)} data sets:{listed}\nChoose one by giving --data one of its files, "
            "or join them with --data SPLIT=PATH for each file."
        )
    return best[0]


def files_by_split(members: FileSet, named: Candidate | None = None) -> list[QuestionFile]:
    """One file for each split, or its shards."""
    words = {one.word for one in members if one.source.split == "val"}
    by_split: dict[str, FileSet] = {}
    for one in members:  # beside val, eval and dev are splits of their own
        apart = len(words) > 1 and one.word in LOOSE
        by_split.setdefault(one.word if apart else one.source.split, []).append(one)
    sources = []
    for split, twins in by_split.items():
        if named is not None:
            alike = [
                one
                for one in twins
                if one.source.path.suffixes[-1:] == named.source.path.suffixes[-1:]
                and extension(one.source.path) == extension(named.source.path)
            ]
            twins = alike or twins
        twins = [one for one in twins if extension(one.source.path) not in SPARE_FORMATS] or twins
        if not _are_shards(twins):
            if named not in twins:
                raise PipelineError(
                    f"More than one file could be the same split: {_paths(twins)}. "
                    "Remove the spare ones, or give --data the file to use."
                )
            twins = [one for one in twins if one is named]
        sources += [replace(one.source, split=split) for one in twins]
    return sources


def _are_shards(twins: Sequence[Candidate]) -> bool:
    paths = [one.source.path for one in twins]
    alike = (
        len({(path.parent, path.suffix, one.word) for path, one in zip(paths, twins, strict=True)})
        == 1
    )
    return len(twins) == 1 or (alike and all(one.shard for one in twins))


def _rank(members: FileSet, columns: Columns) -> tuple[bool, ...]:
    """Lowest first. A table with no split, such as all.csv, yields to files that have one."""
    first, splits = members[0], _splits(members)
    by_column = "split" in find_fields(first.source.names, columns)
    only_loose = all(one.word in LOOSE for one in members)
    unsplit = splits == {""}
    trains = "train" in splits or (unsplit and by_column)
    return first.doubtful, not trains, only_loose, unsplit, first.nested


def _splits(members: FileSet) -> set[str]:
    return {one.source.split for one in members}


def _paths(members: FileSet) -> str:
    return examples([one.source.path for one in members], 6)
