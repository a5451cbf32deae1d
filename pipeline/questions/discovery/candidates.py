"""What each file of a folder is: questions or not, of which split, and akin to which others."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.questions.columns import DOUBTFUL, Columns, find_fields, name_key, require_fields
from pipeline.questions.dataset import SHARD, QuestionFile
from pipeline.questions.formats.files import HEAD_BYTES, extension, read_bytes
from pipeline.questions.formats.records import EXTENSIONS, JSON, WORKBOOKS, peek
from pipeline.questions.formats.workbooks import unpacked_size
from pipeline.questions.from_records import ANNOTATED
from pipeline.questions.splits import SPELLINGS, split_name, split_word

ASKING = re.compile(
    rb'question|query|conversations|messages|prompt|\?"|\A\s*\[\s*\[', re.IGNORECASE
)
QUESTION_FIELD = re.compile(rb"\b(?:question|query)s?\b", re.IGNORECASE)
VQA_NAME = re.compile("openended_|mscoco|abstract_v002", re.IGNORECASE)
GQA_NAME = re.compile(r"(.*?)([a-z]+)_(balanced|all)_questions(?:_\d+)?")
OUR_OUTPUT = (
    {"prediction", "confidence"},
    {"questionid", "answer", "predicted"},
    {"overall", "rule"},
)
RESULTS = ({"questionid", "answer"}, {"questionid", "prediction"}, {"image", "answer"})
SMALL_BYTES = 1 << 20
CROWD = 200  # more files than this are labels of single pictures, unless their names say otherwise


@dataclass(frozen=True)
class Candidate:
    source: QuestionFile
    set_key: tuple[str, ...]  # files are one data set when they differ only in split and format
    word: str = ""  # for its split, as its name spells it
    shard: bool = False
    nested: bool = False  # whether it is in a split's own folder
    doubtful: bool = False  # whether it could as well hold captions
    problem: PipelineError | None = None
    asks: bool = True  # whether a file with a problem shows any sign of holding questions


def scan(folder: Path, columns: Columns, named: Path | None = None) -> list[Candidate]:
    """The files of a folder, and of its subfolders that are named like a split.

    Beside a `named` file, a large workbook is opened only if its name makes it of the same set.
    """
    files, folders = listing(folder)
    if named is not None:
        set_key = _by_name(named, None).set_key
        files = [p for p in files if not _is_large_book(p) or _by_name(p, None).set_key == set_key]
    return examine_all(files, columns) + scan_splits(folder, folders, columns)


def scan_splits(folder: Path, subfolders: Sequence[Path], columns: Columns) -> list[Candidate]:
    found = []
    patterns = Counter(split_word(inner.name)[1] for inner in subfolders)
    for inner in subfolders:
        word, pattern = split_word(inner.name)
        # vqa_test is a split's folder only beside vqa_train.
        if not word or not (pattern in ("*", "*_all_questions") or patterns[pattern] > 1):
            continue
        for one in examine_all(listing(inner)[0], columns):
            if one.source.kind == "gqa":  # train_all_questions is a folder of shards
                set_key = (str(folder.resolve()), *one.set_key[1:])
                found.append(replace(one, set_key=set_key))
                continue
            source = replace(one.source, split=one.source.split or split_name(word))
            set_key = (str(folder.resolve()), pattern, *one.set_key[1:])
            found.append(
                replace(one, source=source, set_key=set_key, word=one.word or word, nested=True)
            )
    return found


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that may hold questions, and the subfolders."""
    files, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name[0] in ".~":
                    continue
                if entry.is_dir():
                    folders.append(folder / entry.name)
                elif (
                    entry.name.lower().removesuffix(".gz").endswith(EXTENSIONS) and entry.is_file()
                ):
                    files.append(folder / entry.name)
    except PermissionError:
        pass
    if len(files) > CROWD:
        files = [path for path in files if _stands_out(path)]
    return sorted(files), sorted(folders)


def examine_all(files: Sequence[Path], columns: Columns) -> list[Candidate]:
    by_name = {_bare_name(path): path for path in files}
    partners = {path: _partner(path, by_name) for path in files}
    annotations = set(partners.values())
    examined = (examine(path, partners[path], columns) for path in files if path not in annotations)
    return [one for one in examined if one is not None]


def named_source(path: Path, columns: Columns) -> QuestionFile:
    """A file that the user named is read whatever it looks like, or refused with the reason."""
    partner = _partner(path, {_bare_name(other): other for other in listing(path.parent)[0]})
    return _read_start(_by_name(path, partner), columns).source


def examine(path: Path, partner: Path | None, columns: Columns) -> Candidate | None:
    """None for our own outputs."""
    one, head = _by_name(path, partner), b""
    try:
        head = read_bytes(path, HEAD_BYTES).replace(b"\0", b"")
        large = extension(path) in JSON and path.stat().st_size > SMALL_BYTES
        if large and not (columns or one.set_key[-1] == "*" or ASKING.search(head)):
            return None  # such as COCO's own annotations, which take seconds to open
        one = _read_start(one, columns, check=False)
        names = set(map(name_key, one.source.names))
        if names in RESULTS or any(marks <= names for marks in OUR_OUTPUT):
            return None
        if one.source.names or one.source.kind == "table":
            require_fields(path, one.source.names, columns, ("image", "question"))
    except PipelineError as error:
        if one.source.names or extension(path) == ".txt":
            question = find_fields(one.source.names, columns).get("question", DOUBTFUL)
            return replace(one, problem=error, asks=name_key(question[0]) not in DOUBTFUL)
        return replace(one, problem=error, asks=bool(QUESTION_FIELD.search(head)))
    fields = find_fields(one.source.names, columns)
    doubtful = "question" not in columns and name_key(fields.get("question", ("",))[0]) in DOUBTFUL
    if doubtful and "answer" not in fields:
        return replace(one, doubtful=True, problem=PipelineError(_captions(path)), asks=False)
    return replace(one, doubtful=doubtful)


def picture_folder(path: Path) -> str:
    """In Hugging Face's image folders, each split's metadata names the pictures beside it."""
    folder = path.absolute().parent.name
    is_metadata = _bare_name(path).startswith("metadata.")
    return folder if is_metadata and split_name(folder) in SPELLINGS.values() else ""


def _is_large_book(path: Path) -> bool:
    with suppress(OSError):
        return extension(path) in WORKBOOKS and unpacked_size(path) > SMALL_BYTES
    return False


def _captions(path: Path) -> str:
    return f"{path} has text and no answers. If the text is questions, give --data the file itself."


def _stands_out(path: Path) -> bool:
    name = path.name.lower()
    word, pattern = split_word(path.name)
    numbered = re.search(r"\d{3}", pattern)
    marked = re.search("parquet|metadata|question|answer|annotation|qa|-of-", name)
    return bool(marked or (word and not numbered) or extension(path) not in (".json", ".txt"))


def _bare_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _partner(path: Path, by_name: dict[str, Path]) -> Path | None:
    name = _bare_name(path).replace("openended_", "")
    names = (name.replace("questions", word) for word in ("annotations", "answers"))
    return next((by_name[n] for n in names if n != name and n in by_name), None)


def _by_name(path: Path, partner: Path | None) -> Candidate:
    stem = path.name[: len(_bare_name(path)) - len(extension(path))]
    numbered = stem.isdecimal() and extension(path) == ".parquet"  # train/0000.parquet
    unsharded = "" if numbered else SHARD.sub("", stem)
    word, pattern = split_word(unsharded)
    source = QuestionFile(path, "table", split_name(word), partner, folder=picture_folder(path))
    return Candidate(source, (str(path.parent.resolve()), pattern), word, unsharded != stem)


def _read_start(one: Candidate, columns: Columns, check: bool = True) -> Candidate:
    """Learn the file's kind, and unless it is an official file, its fields."""
    path = one.source.path
    kind = _kind(path)
    source = replace(one.source, kind=kind)
    if kind == "gqa" and (name := GQA_NAME.fullmatch(_bare_name(path).removesuffix(".json"))):
        # The larger, unbalanced files are further splits of the same set.
        apart = name[3] == "all" and name[2] != "submission"
        source = replace(source, split=split_name(name[2]) + "-all" * apart)
        one = replace(
            one,
            set_key=(one.set_key[0], f"{name[1]}*_questions"),
            word=name[2],
            shard=name[0][-1].isdecimal(),
        )
    if kind in ("vqa", "gqa") and not columns:
        return replace(one, source=source)
    first = peek(path, columns)
    if first.problems and not first.columns:
        at = min(first.problems)
        raise PipelineError(f"{path}, row {first.numbers[at]}: {first.problems[at]}.")
    names = tuple(first.columns)
    if check and names:
        require_fields(path, names, columns, ("image", "question"))
    fields = find_fields(names, columns)
    if "answer" in fields:
        source = replace(source, annotations=None)
    elif (
        source.annotations is None
        and extension(path) == ".json"
        and fields.keys() >= {"id", "question"}
    ):
        beside = find_fields(peek(path, columns, ANNOTATED).columns, columns)
        if "answer" in beside and "question" not in beside:  # both lists in one file
            source = replace(source, annotations=path)
    return replace(one, source=replace(source, names=names))


def _kind(path: Path) -> str:
    if extension(path) != ".json":
        return "table"
    head = read_bytes(path, HEAD_BYTES).lstrip()
    listed = head[:1] == b"{" and re.search(rb'"questions"\s*:\s*\[\s*(\{[^}]*)', head)
    if listed and b'"question_id"' in listed[1] and b'"image_id"' in listed[1]:
        return "vqa" if VQA_NAME.search(path.name) and b'"answer' not in listed[1] else "table"
    if "openended_" in path.name.lower() and head[:1] == b"{" and not listed:
        return "vqa"
    if re.match(rb'\{\s*"[^"]*"\s*:\s*\{', head) and b'"imageId"' in head:
        return "gqa"
    if (
        head[:1] == b"["
        and b'"question"' in head
        and (b'"VizWiz_' in head or b'"answerable"' in head)
    ):
        return "vizwiz"
    return "table"
