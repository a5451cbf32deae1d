"""Bottom-up attention features as TSV, in the original layout or in LXMERT's."""

import base64
import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from extract.foreign import Foreign, Item
from pipeline.encoders.images import content_key
from pipeline.errors import PipelineError

# Both layouts start with the id, and end with num_boxes, boxes and features.
COLUMN_COUNTS = (6, 10)
MAX_LINE_BYTES = 1 << 28


def open_tsv(path: Path, max_boxes: int) -> Foreign:
    first = next(_items(path, max_boxes, None), None)
    if first is None:
        raise PipelineError(f"{path} holds no images.")
    channels = first.load().shape[1]
    return Foreign(channels, max_boxes, None, None, partial(_items, path, max_boxes, channels))


def _items(path: Path, max_boxes: int, channels: int | None) -> Iterator[Item]:
    with path.open("rb", buffering=1 << 22) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
            cells, where = line.strip().split(b"\t"), f"{path}, row {number}"
            cells = [cell.strip(b'" ') for cell in cells]
            if cells == [b""] or cells[-1][:9].lower() == b"features":  # empty, or a header
                continue
            if len(cells) not in COLUMN_COUNTS:
                raise PipelineError(
                    f"{where}: found {len(cells)} tab-separated columns. Bottom-up TSV has 6, or "
                    "10 in LXMERT's layout, ending with num_boxes, boxes and features. "
                    "Is the file cut short?"
                )
            if not cells[-3].isdigit():
                raise PipelineError(f"{where}: num_boxes must be a whole number.")
            boxes = int(cells[-3])
            if not 1 <= boxes <= max_boxes:
                raise PipelineError(
                    f"{where}: {boxes} boxes, where 1 to {max_boxes} are allowed. For more, import "
                    "into a new store with a larger --max-boxes."
                )
            name = cells[0].removeprefix(codecs.BOM_UTF8).decode(errors="backslashreplace").strip()
            load = partial(_decode, cells[-1], boxes, channels, where)
            yield Item(name, content_key(cells[-1]), load)


def _decode(cell: bytes, boxes: int, channels: int | None, where: str) -> NDArray:
    # Python 3's csv module writes bytes as b'...'.
    text = cell[2:-1] if cell.startswith(b"b'") else cell
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
        return values.reshape(boxes, channels or -1).copy()
    except ValueError:
        raise PipelineError(
            f"{where}: the features are not base64 float32 values for {boxes} boxes"
            f"{f' of {channels} channels' if channels else ''}. Is the file cut short?"
        ) from None
