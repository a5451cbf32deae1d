"""Bottom-up attention features as TSV, in the original layout or in LXMERT's."""

import base64
import codecs
from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from extract.feature_file import FeatureFile, Item, TruncatedRow
from pipeline.errors import PipelineError
from pipeline.system.console import counted
from pipeline.system.hashes import content_key

# Both layouts start with the id, and end with num_boxes, boxes and features.
COLUMN_COUNTS = (6, 10)
MAX_LINE_BYTES = 1 << 28
FIRST_ROWS = 3  # that say how many channels there are; any one may be cut


def open_tsv(path: Path, max_boxes: int) -> FeatureFile:
    with closing(_items(path, max_boxes, None)) as items:
        first = list(islice(items, FIRST_ROWS))
    if not first:
        raise PipelineError(f"{path} holds no images.")
    widths, problems = [], []
    for item in first:
        try:
            if isinstance(item, TruncatedRow):
                raise PipelineError(item.problem)
            widths.append(item.load().shape[1])
        except PipelineError as problem:
            problems.append(problem)
    if not widths:
        raise problems[0]
    channels = max(widths)
    return FeatureFile(channels, max_boxes, None, None, partial(_items, path, max_boxes, channels))


def _items(path: Path, max_boxes: int, channels: int | None) -> Generator[Item | TruncatedRow]:
    with path.open("rb", buffering=1 << 22) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
            cells = line.removeprefix(codecs.BOM_UTF8).strip().split(b"\t")
            cells = [cell.strip(b'" ') for cell in cells]
            if any(cells) and cells[-1][:9].lower() != b"features":  # not empty, nor a header
                yield _row(cells, f"{path}, row {number}", max_boxes, channels)


def _row(
    cells: list[bytes], where: str, max_boxes: int, channels: int | None
) -> Item | TruncatedRow:
    name = cells[0].decode(errors="backslashreplace").strip()
    if len(cells) not in COLUMN_COUNTS:
        return TruncatedRow(
            name,
            f"{where}: found {counted(len(cells), 'tab-separated column')}. Bottom-up TSV has 6, "
            "or 10 in LXMERT's layout, ending with num_boxes, boxes and features. Is the file cut "
            "short?",
        )
    if not cells[-3].isdigit() or len(cells[-3]) > 9:
        return TruncatedRow(name, f"{where}: num_boxes must be a whole number.")
    boxes = int(cells[-3])
    if not 1 <= boxes <= max_boxes:
        raise PipelineError(
            f"{where}: {boxes} boxes, where 1 to {max_boxes} are allowed. For more, import "
            "into a new store with a larger --max-boxes."
        )
    # Python 3's csv module writes bytes as b'...'.
    text = cells[-1][2:].removesuffix(b"'") if cells[-1].startswith(b"b'") else cells[-1]
    problem = (
        f"{where}: the features are not base64 float32 values for {counted(boxes, 'box', 'boxes')}"
        f"{f' of {channels} channels' if channels else ''}. Is the file cut short?"
    )
    if len(text) < 4 * -(-4 * boxes * (channels or 1) // 3):
        return TruncatedRow(name, problem)
    return Item(name, content_key(cells[-1]), partial(_decode, text, boxes, channels, problem))


def _decode(text: bytes, boxes: int, channels: int | None, problem: str) -> NDArray:
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
        return values.reshape(boxes, channels or -1).copy()
    except ValueError:
        raise PipelineError(problem) from None
