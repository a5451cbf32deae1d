"""Finding the question files of one data set in a folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.questions.cells import HEAD_BYTES, extension, looks_like_table
from pipeline.questions.dataset import UNSPLIT, DataSet, Source, split_name
from pipeline.questions.sources import read_bytes

EXTENSIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
SPLIT = re.compile(
    r"(?<![a-z])(test[-_]?dev|train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev)(?:20\d\d)?(?![a-z])"
)


def find_data(data: Path | None, also: Iterable[Path] = ()) -> DataSet:
    """`data` is a folder, or any file of the data set. Without it, the usual places are tried."""
    if data is not None and not data.exists():
        raise PipelineError(f"{data} does not exist. Give --data the folder of your questions.")
    if data is not None and data.is_file():
        return _around(data)
    folders = [Path("vqa"), Path(), *also] if data is None else [data, data / "vqa"]
    folders = list({f.resolve(): f for f in reversed(folders) if f.is_dir()}.values())[::-1]
    found = [found for folder in folders for found in _data_sets(folder)]
    if not found:
        raise PipelineError(
            f"No question files in {', '.join(f'{folder}/' for folder in folders)}. Expected the "
            "JSON files of VQA, VizWiz or GQA, or train.csv and val.csv (also .tsv, .jsonl, "
            ".parquet) with image, question and answer columns. Name their folder with --data."
        )
    if len(found) > 1:
        listed = "".join(f"\n  {_names(sources)}" for sources in found)
        raise PipelineError(
            f"Found {len(found)} data sets:{listed}\nChoose one by giving --data one of its files."
        )
    return _checked(found[0])


def _around(file: Path) -> DataSet:
    """The data set that a file belongs to. The file itself wins over a twin in another format."""
    for sources in _data_sets(file.parent):
        for name, source in sources:
            if file.name in (source.path.name, source.annotations and source.annotations.name):
                kept = [
                    (other, twin)
                    for other, twin in sources
                    if extension(twin.path) == extension(file)
                    or [n for n, _ in sources].count(other) == 1
                ]
                return _checked([(n, s) for n, s in kept if n != name] + [(name, source)])
    return DataSet({UNSPLIT: Source("table", file)})  # reading it will say what is wrong


def _names(sources: Sequence[tuple[str, Source]]) -> str:
    return ", ".join(str(source.path) for _, source in sources)


def _checked(sources: Sequence[tuple[str, Source]]) -> DataSet:
    by_split = dict(sources)
    if len(by_split) < len(sources):
        raise PipelineError(
            f"More than one file could be the same split: {_names(sources)}. "
            "Remove the spare ones, or give --data the file to use."
        )
    return DataSet(by_split)


def _data_sets(folder: Path) -> list[list[tuple[str, Source]]]:
    """Files are one data set when their names differ only in the split and the extension."""
    files = [
        path
        for path in sorted(folder.iterdir())
        if extension(path) in EXTENSIONS and path.name[0] not in ".~" and path.is_file()
    ]
    by_name = {path.name.lower().removesuffix(".gz"): path for path in files}
    families: dict[str, list[tuple[str, Source]]] = {}
    for path in files:
        name = path.name.lower().removesuffix(".gz")
        stem = name.removesuffix(extension(path))
        marks = list(SPLIT.finditer(stem))
        split, family = UNSPLIT, name
        if marks:
            split = split_name(marks[-1][1])
            family = stem[: marks[-1].start()] + "*" + stem[marks[-1].end() :]
        try:
            kind = _kind(path, named_as_split=family == "*")
        except PipelineError:
            if marks:
                raise
            kind = None  # an unreadable file that does not claim to be a split is not our concern
        if kind is None or "multiplechoice_" in name:
            continue
        annotations = None
        if kind == "vqa":
            expected = name.replace("openended_", "").replace("questions", "annotations")
            annotations = by_name.get(expected) if expected != name else None
        if kind == "gqa" and "*_all" in family:  # the larger, unbalanced files of the same set
            split, family = f"{split}-all", family.replace("*_all", "*_balanced")
        families.setdefault(family, []).append((split, Source(kind, path, annotations)))
    # A table with no split in its name, such as all.csv, yields to files that have one.
    found = list(families.values())
    return [sources for sources in found if sources[0][0] != UNSPLIT] or found


def _kind(path: Path, named_as_split: bool) -> str | None:
    if extension(path) == ".json":
        name, head = path.name.lower(), read_bytes(path, HEAD_BYTES).lstrip()
        if "openended_" in name or (head[:1] == b"{" and re.search(rb'"questions"\s*:\s*\[', head)):
            return "vqa"
        if re.match(rb'\{\s*"[^"]*"\s*:\s*\{', head) and b'"imageId"' in head:
            return "gqa"
        if head[:1] != b"[":
            return "table" if named_as_split and b'"question"' in head else None
        if b'"question"' in head and (b'"VizWiz_' in head or b'"answerable"' in head):
            return "vizwiz"
    return "table" if named_as_split or looks_like_table(path) else None
