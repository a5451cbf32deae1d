"""A data set: its files, and the splits that they give. Nothing is held out here."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import PipelineError, examples
from pipeline.questions import choices
from pipeline.questions.answer_map import AnswerMap
from pipeline.questions.answers import answer_class
from pipeline.questions.choices import EARLIER, TEXT, Answered
from pipeline.questions.columns import INDEXES, Columns, Fields, find_fields, name_key
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.official import is_ok_vqa, read_gqa, read_vqa
from pipeline.questions.from_records import read_table
from pipeline.questions.splits import SPELLINGS, UNSPLIT, split_name
from pipeline.questions.table import (
    BLANK,
    CAUSES,
    NO_PICTURE,
    TOO_LONG,
    Split,
    distinct,
    has_choices,
    has_votes,
    make_table,
    too_long,
    with_column,
)
from pipeline.questions.tokens import question_problem
from pipeline.system.console import doing, say
from pipeline.system.files import printable

SHARD = re.compile(
    r"[-_.]\d+[-_]of[-_](\d+)(?:-[0-9a-f]+)?$|[-_.](?:part|shard)[-_]?\d+$|-0\d{3,}$"
)
USUAL_ORDER = ("train", "val", "test")


@dataclass(frozen=True)
class QuestionFile:
    """One file of questions."""

    path: Path
    kind: str
    split: str  # by its name or its folder's; "" if neither says
    annotations: Path | None = None  # where its answers are, if not beside the questions
    names: tuple[str, ...] = ()  # of its first records' fields; none for an official file
    folder: str = ""  # that its pictures' names are relative to
    forced: bool = False  # whether the user gave its split


@dataclass
class DataSet:
    sources: list[QuestionFile]
    columns: dict[str, str] = field(default_factory=dict)
    given: list[tuple[str, Path]] = field(default_factory=list)  # with `columns`, finds it again
    passed_over: list[str] = field(default_factory=list)
    named: QuestionFile | None = None  # the file that was named on its own
    asked_keys: str | None = None  # by --answer-keys
    remembered: str | None = None  # the `answer_keys` of a run
    split_values: dict[str, str] = field(default_factory=dict)  # by --splits: each value's split
    answer_map: AnswerMap | None = None
    batches: Sequence[Path] = ()  # a run's own files, whose pictures its store has too
    _tables: dict[QuestionFile, tuple[pa.Table, bool]] = field(default_factory=dict, init=False)
    _answered: dict[tuple[QuestionFile, str], Answered] = field(default_factory=dict, init=False)
    _decided: str | None = field(default=None, init=False)
    _read: dict[str, Split] = field(default_factory=dict, init=False)

    @property
    def anchor(self) -> Path:
        """One of the files. Passed as --data, it selects this data set among others."""
        return min(
            self.sources, key=lambda s: (len(s.path.parts), s.split != "train", s.split)
        ).path

    @property
    def splits(self) -> list[str]:
        return [name for name in USUAL_ORDER if name in self._files] + sorted(
            self._files.keys() - set(USUAL_ORDER)
        )

    @cached_property
    def held_back(self) -> bool:
        """Whether val is really the test set, as OK-VQA's is, so that no epoch is chosen on it."""
        official = (s for s in self.sources if (s.kind, s.split) == ("vqa", "val") and not s.forced)
        return any(is_ok_vqa(source.path, source.annotations) for source in official)

    @property
    def answer_keys(self) -> str | None:
        """What the answers beside choices are, for a run to remember once its splits are read."""
        if self.remembered == EARLIER:
            return EARLIER
        return self._decided or self.asked_keys or self.remembered

    @property
    def settled_columns(self) -> dict[str, str]:
        """`columns`, and whether answer1, answer2, ... are choices: a test file cannot tell."""
        first = self.files(self.splits[0])[0]
        numbered = self.fields(first).get("numbered", ())
        shared = numbered and all(set(numbered) <= set(source.names) for source in self.sources)
        if shared and "choices" not in self.fields(first) and has_choices(self._table(first)[0]):
            return self.columns | {"choices": "+".join(numbered)}
        return self.columns

    @cached_property
    def homes(self) -> list[str]:
        """For each file, where its pictures would be: in a folder of its name, or beside it."""
        files = [*(source.path for source in self.sources), *self.batches]
        named = (path.absolute().with_suffix("") for path in files)
        return [printable((path if path.is_dir() else path.parent).resolve()) for path in named]

    def read_afresh(self) -> DataSet:
        """The same files, without what a run remembered of them."""
        return replace(self, remembered=None)

    def has(self, name: str) -> bool:
        return split_name(name) in self._files

    def choose(self, name: str | None = None) -> Split:
        """The split to score. By default: the file named on its own, val, or the only one."""
        if self.splits == [UNSPLIT]:
            return self.read(UNSPLIT)
        if name is None and self.named and len(own := self._splits_of(self.named)) == 1:
            return self.read(own[0])
        return self.read(name or (self.splits[0] if len(self.splits) == 1 else "val"))

    def read(self, name: str) -> Split:
        if not self.has(name):
            raise PipelineError(
                f"The data at {self.anchor} has no split '{name}'. It has: {', '.join(self.splits)}"
                f". Name one of those (--split to score, --set splits=NAME to train), or give "
                f"each split's file as --data {name}=PATH."
            )
        name = split_name(name)
        if name not in self._read:
            self._read[name] = self._assemble(name, self._files[name])
        return self._read[name]

    def files(self, name: str) -> list[QuestionFile]:
        return self._files[split_name(name)]

    def fields(self, source: QuestionFile) -> Fields:
        return find_fields(source.names, self.columns_for(source))

    @cached_property
    def _files(self) -> dict[str, list[QuestionFile]]:
        files: dict[str, list[QuestionFile]] = {}
        for source in self.sources:
            for name in self._splits_of(source):
                files.setdefault(name, []).append(source)
        for name, sources in files.items():
            if any(source.forced for source in sources):
                files[name] = [s for s in sources if s.forced or self._is_added(s)]
                if passed := [s.path for s in sources if s not in files[name]]:
                    say(
                        f"--data {name}=PATH takes the place of the '{name}' of {examples(passed)}."
                    )
                continue
            if len({source.split for source in sources} - {""}) > 1:
                raise PipelineError(
                    f"The files' names and their split columns disagree: "
                    f"{examples([s.path for s in sources])} all hold rows of '{name}'. To go by "
                    "the names, add --columns split= (with nothing after it); or remove one file."
                )
        return files

    def _is_added(self, source: QuestionFile) -> bool:
        """Whether the user named it, and nothing gives it a split."""
        return ("", source.path) in self.given and not (
            source.split or any(self.split_cells(source))
        )

    def split_cells(self, source: QuestionFile) -> list[str]:
        """The values of the file's split column."""
        return (
            distinct(self._table(source)[0]["split"])[0] if "split" in self.fields(source) else []
        )

    def _named(self, cells: Sequence[str]) -> list[str]:
        """Each value's split. A split that --splits makes has no other values than it gives."""
        given = [self.split_values.get(answer_class(cell)) for cell in cells]
        taken = set(self.split_values.values()) if any(given) else ()
        own = (f"other-{name}" if name in taken else name for name in map(split_name, cells))
        return [ours or theirs for ours, theirs in zip(given, own, strict=True)]

    def _splits_of(self, source: QuestionFile) -> list[str]:
        return sorted(set(self._labels(source)[0]))

    def _labels(self, source: QuestionFile) -> tuple[list[str], np.ndarray | None]:
        """The splits of the file's rows, and if its column decides, each row's among them."""
        fallback = source.split or (
            UNSPLIT if len({s.split for s in self.sources}) == 1 else "train"
        )
        if not any(self.split_cells(source)):
            # Beside a file that has splits, one that has none is more to train on.
            is_added = fallback == UNSPLIT and any(any(self.split_cells(s)) for s in self.sources)
            return ["train" if is_added else fallback], None
        cells, cell_of = distinct(self._table(source)[0]["split"])
        labels = [name or source.split for name in self._named(cells)]
        if source.forced:
            return [source.split], None
        known = any(split_name(cell) in SPELLINGS.values() for cell in cells)
        # val.csv may have been cut from a table whose column says train throughout.
        cut = len(set(labels)) == 1 and any(s.split != source.split for s in self.sources)
        by_name = source.split and (cut or not (known or "split" in self.columns))
        if by_name and self.split_values.keys().isdisjoint(map(answer_class, cells)):
            return [fallback], None
        if not all(labels):
            raise PipelineError(f"{source.path}: some rows have an empty split. Fill them in.")
        return labels, cell_of

    def _rows(self, source: QuestionFile, name: str) -> pa.Table:
        table = self._table(source)[0]
        labels, label_of = self._labels(source)
        if source.forced:  # train=all.csv means its training rows, if it tells them from others
            cells, label_of = distinct(table["split"])
            labels = self._named(cells)
        if label_of is None or name not in labels:
            return table
        return table.filter((np.array(labels) == name)[label_of])

    def _assemble(self, name: str, sources: Sequence[QuestionFile]) -> Split:
        _check_shards(name, sources)
        parts = [self._with_answers(source, name) for source in sources]
        table, numbered = pa.concat_tables(parts), any(self._table(s)[1] for s in sources)
        if (numbered and len(parts) > 1) or _count_again(table, self.homes):
            numbered = True
            table = table.set_column(0, "id", pa.array(np.arange(1, len(table) + 1)).cast("string"))
        if pc.count_distinct(table["id"]).as_py() < len(table):
            ends = list(accumulate(map(len, parts)))
            columns = {column: table[column] for column in ("id", "image", "question")}
            make_table(columns, lambda at: str(sources[bisect(ends, at)].path))
        if sources[0].kind == "table" and has_votes(table) is False and not self._has_votes:
            table = with_column(table, "alternatives", np.ones(len(table), bool))
        split = Split(name, sources[0].kind, table, numbered, answer_keys=self.answer_keys)
        split = replace(
            split, columns=self.columns_for(sources[0]), folder=sources[0].folder, homes=self.homes
        )
        split = split.merged(self.answer_map) if self.answer_map else split
        return _omit(split, examples([source.path for source in sources], 2))

    def _with_answers(self, source: QuestionFile, name: str) -> pa.Table:
        """The rows, with each key replaced by the choice that it stands for."""
        table = self._rows(source, name)
        part = self._part(source, name, table)
        if self.remembered == EARLIER:
            offered = self.fields(source).get("choices") or self.fields(source).get("numbered", ())
            first = int(len(offered) > 1 and not name_key(offered[0]).endswith("0"))
            answers = part and part.under(choices.as_earlier(part, first))
        elif (part and part.is_hidden) or _only_question_marks(table):
            say(f"{source.path}: every answer of '{name}' is one placeholder, so it has none.")
            answers = [[]] * len(table)
        else:
            answers = part and part.under(self._keys if self._keys in part.fitting else TEXT)
        return with_column(table, "answers", answers) if answers else table

    def _part(self, source: QuestionFile, name: str, table: pa.Table) -> Answered | None:
        if (source, name) not in self._answered and has_choices(table):
            is_index = name_key(self.fields(source).get("answer", ("",))[0]) in INDEXES
            self._answered[source, name] = Answered(source.path, table, is_index)
        return self._answered.get((source, name))

    @property
    def _keys(self) -> str:
        if self._decided is None:
            parts = [part for each in self._readable() if (part := self._part(*each))]
            self._decided = choices.decide(parts, self.asked_keys, self.remembered)
        return self._decided

    @cached_property
    def _has_votes(self) -> bool:
        return any(has_votes(table) for _, _, table in self._readable())

    def _readable(self) -> Iterator[tuple[QuestionFile, str, pa.Table]]:
        """Each split's rows in each file. A file's faults wait until its own split is asked for."""
        for name, sources in self._files.items():
            for source in sources:
                with suppress(PipelineError):
                    yield source, name, self._rows(source, name)

    def _table(self, source: QuestionFile) -> tuple[pa.Table, bool]:
        if source not in self._tables:
            with doing(f"Reading {source.path.name}"):
                table, numbered = self._parsed(source)
            table = with_column(table, "file", np.full(len(table), self.sources.index(source)))
            self._tables[source] = with_column(table, "record", np.arange(len(table))), numbered
        return self._tables[source]

    def _parsed(self, source: QuestionFile) -> tuple[pa.Table, bool]:
        if source.kind == "vqa" and not source.names:
            return read_vqa(source.path, source.annotations), False
        if source.kind == "gqa" and not source.names:
            return read_gqa(source.path), False
        reading = Reading(self.columns_for(source), earlier=self.remembered == EARLIER)
        return read_table(source.path, source.annotations, reading, source.folder)

    def columns_for(self, source: QuestionFile) -> Columns:
        if source.kind == "vizwiz":
            return {"id": "image", "image": "image", **self.columns}
        # A test file lacks `answer`, and its answer1, answer2, ... are choices if train's are.
        own = find_fields(source.names, self.columns).get("answer", ())
        for other in self.sources if len(own) > 1 else []:
            alike = find_fields(other.names, self.columns).get("numbered") == own
            if alike and any(self._table(other)[0]["choices"][:50].to_pylist()):
                return {**self.columns, "answer": "", "choices": "+".join(own)}
        return self.columns


def _count_again(table: pa.Table, homes: Sequence[str]) -> bool:
    """Whether files, or values of a split column, use the same ids for other questions.

    One row given twice is still refused.
    """
    if pc.count_distinct(table["id"]).as_py() == len(table):
        return False
    home = np.unique(homes, return_inverse=True)[1][table["file"].to_numpy()]
    rows = table.select(["id", "image", "question"]).append_column("home", pa.array(home))
    return len(rows.group_by(rows.column_names).aggregate([])) == len(table)


def _only_question_marks(table: pa.Table) -> bool:
    return bool(pc.all(pc.equal(pc.list_flatten(table["answers"]), "?")).as_py())


def _omit(split: Split, files: str) -> Split:
    """Without the rows that no model can be trained or scored on. Each cause is announced."""
    table, omitted = split.table, {}
    blank = pc.list_value_length(table["answers"]).to_numpy() == 0
    causes = {
        BLANK: blank & ~blank.all(),
        NO_PICTURE: pc.equal(table["image"], "").to_numpy(),
        TOO_LONG: too_long(table),
    }
    kept = np.ones(len(table), bool)
    for cause, marked in causes.items():
        if not (rows := kept & marked).any():
            continue
        omitted[cause], kept = table.filter(rows), kept & ~rows
        first = omitted[cause][:3].to_pylist()
        if not kept.any():
            problem = question_problem(first[0]["question"]) or "the image is empty"
            raise PipelineError(
                f"{files}, row {first[0]['row'] or 1}: {problem}. No question of '{split.name}' "
                "is left without such rows. Mend them, or name other fields with --columns."
            )
        shown = (f"'{r['question'][:50]}' ({r['image'] or 'row ' + str(r['row'])})" for r in first)
        which = f"questions of '{split.name}' that {CAUSES[cause]}, such as {', '.join(shown)}"
        say(f"{files}: left out {rows.sum():,} of {len(table):,} {which}.")
    return replace(split, table=table.filter(kept), omitted=omitted) if omitted else split


def _check_shards(name: str, sources: Sequence[QuestionFile]) -> None:
    shard = SHARD.search(sources[0].path.name.removesuffix(".gz").rpartition(".")[0])
    if shard and shard[1] and not sources[0].forced and len(sources) != int(shard[1]):
        raise PipelineError(
            f"'{name}' has {int(shard[1]):,} shards, and {len(sources):,} are beside "
            f"{sources[0].path}. Restore the set; or to use what is there, give --data {name}=FILE."
        )


def submission_note(data: DataSet, split: Split) -> str | None:
    """What to know before sending a split's results to its data set's server."""
    if split.kind == "vqa" and split.name == "test-dev":
        return (
            "The evaluation server rejects a file that answers only test-dev. To submit, use "
            "--split test: that file is the one for the test-dev phase too."
        )
    if split.kind == "gqa" and not split.answered and split.name != "submission":
        where = (
            "" if data.has("submission") else " Put submission_all_questions.json with the rest."
        )
        return f"GQA's server takes only the answers to --split submission.{where}"
    return None
