"""The user's own rows, each with its prediction and score."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.questions.dataset import DataSet
from pipeline.questions.rows import own_cells
from pipeline.questions.table import Split
from pipeline.scoring import writers
from pipeline.system.outputs import check_output, writing

SUBJECT, OPTION = "the details of a score", "--details"


def check_details(path: Path) -> None:
    check_output(path, SUBJECT, OPTION)
    writers.check_name(path, OPTION)


def details_of(data: DataSet, split: Split, added: Mapping[str, Sequence[Any]]) -> writers.Content:
    """`added` has our columns, `prediction` first."""
    names, own = own_cells(data, split.table)

    def records() -> Iterator[list[Any]]:
        for cells, *ours in zip(own, *added.values(), strict=True):
            yield [*map(cells.get, names), *ours]

    source = data.sources[split.table["file"][0].as_py()].path
    return writers.Content(writers.output_names(names, [*added]), records, source)


def write_details(path: Path, content: writers.Content, rows: int) -> None:
    writers.check_size(path, rows, content.names)
    for number, record in enumerate(content.records(), 2):
        writers.check_cells(path, number, record)
    with writing(path, SUBJECT) as scratch:
        writers.write(scratch, path, content)
