"""The rows of a CSV, TSV, JSON, JSON Lines or Parquet file, before their meaning is known."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.errors import PipelineError, examples
from pipeline.questions.sources import decode_text, read_bytes, read_json

# For each column of ours, the headers that can fill it. The earliest present is taken.
HEADERS = {
    "image": "image imagepath filepath filename imagefile imagename imageid img imgname imgid",
    "question": "question questiontext questions",
    "answers": "answers answer",
    "id": "questionid qid id",
    "answer_type": "answertype",
    "question_type": "questiontype",
    "split": "split",
}
NUMBERED_ANSWER = re.compile(r"answer[0-9]+")
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
HEAD_BYTES = 1 << 16

Row = tuple[int, dict[str, Any]]  # its number in the file, and its cells by plain header


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def plain(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header).lower())


def choose(headers: Iterable[str], column: str) -> str | None:
    present = set(headers)
    return next((name for name in HEADERS[column].split() if name in present), None)


def is_header(cells: Iterable[object]) -> bool:
    headers = [plain(cell) for cell in cells]
    return bool(choose(headers, "image") and choose(headers, "question"))


def is_used(header: str) -> bool:
    known = any(header in names.split() for names in HEADERS.values())
    return known or bool(NUMBERED_ANSWER.fullmatch(header))


def no_header(path: Path, found: Sequence[object]) -> PipelineError:
    return PipelineError(
        f"{path} needs a column for the image (image, image_id, image_name or file_name) and one "
        f"named question. It starts with: {examples([str(c)[:40] for c in found], 8) or 'nothing'}."
    )


def looks_like_table(path: Path) -> bool:
    """Whether the file's start shows our columns. Reads little, so any file may be asked."""
    if extension(path) == ".parquet":
        import pyarrow.parquet as pq

        try:
            return is_header(pq.read_schema(path).names)
        except (OSError, pa.ArrowException):
            return False
    head = read_bytes(path, HEAD_BYTES).decode(errors="replace").replace("\0", "")
    if extension(path) in (".json", ".jsonl", ".ndjson"):
        return is_header(re.findall(r'"([^"\n]{1,30})"\s*:', head))
    return _find_header(head) is not None


def read_rows(path: Path) -> Iterator[Row]:
    match extension(path):
        case ".parquet":
            return _objects(path, enumerate(_parquet(path), 1))
        case ".json":
            return _objects(path, enumerate(read_json(path, list), 1))
        case ".jsonl" | ".ndjson":
            return _objects(path, _json_lines(path))
    return _delimited(path)


def _used(path: Path, headers: Sequence[object]) -> dict[str, int]:
    """The position of each header that we use."""
    positions: dict[str, int] = {}
    for position, header in enumerate(headers):
        if is_used(name := plain(header)) and positions.setdefault(name, position) != position:
            raise PipelineError(f"{path} has two columns named '{header}'. Remove or rename one.")
    return positions


def _objects(path: Path, records: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    layouts: dict[tuple[str, ...], dict[str, int]] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise PipelineError(f"{path}, row {number}: expected an object with named fields.")
        keys, values = tuple(record), list(record.values())
        if all(value in (None, "") for value in values):
            continue
        if keys not in layouts:
            if not layouts and not is_header(keys):
                raise no_header(path, keys)
            layouts[keys] = _used(path, keys)
        yield number, {name: values[position] for name, position in layouts[keys].items()}


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    decoder = msgspec.json.Decoder(float_hook=str)
    lines = io.StringIO(decode_text(read_bytes(path), path), newline=None)
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, decoder.decode(line)
            except msgspec.DecodeError as error:
                raise PipelineError(f"{path}, row {number}: {error}.") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        fields = file.schema_arrow
        if not is_header(fields.names):
            raise no_header(path, fields.names)
        # An embedded picture is a struct of bytes and path; only the path is wanted.
        names = [
            f"{field.name}.path" if pa.types.is_struct(field.type) else field.name
            for field in (fields[position] for position in _used(path, fields.names).values())
        ]
        for batch in file.iter_batches(columns=names):
            # Whole numbers that pandas made floats, to hold a gap, come back as "2" from Arrow.
            cells = [c.cast(pa.string()) if pa.types.is_floating(c.type) else c for c in batch]
            yield from pa.table(cells, batch.schema.names).to_pylist()
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        raise PipelineError(f"Cannot read {path} as Parquet: {error}") from None


def _reader(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(text: str) -> tuple[str, int] | None:
    """The separator, and how many lines stand above the header."""
    for above, line in enumerate(islice(io.StringIO(text, newline=""), MAX_TITLE_ROWS + 1)):
        for separator in SEPARATORS:
            if is_header(next(_reader(line, separator, strict=False), [])):
                return separator, above
    return None


def _delimited(path: Path) -> Iterator[Row]:
    text = decode_text(read_bytes(path), path)
    if (found := _find_header(text[:HEAD_BYTES])) is None:
        raise no_header(path, text[:200].strip().splitlines()[:1])
    separator, above = found
    title = "".join(islice(io.StringIO(text[:HEAD_BYTES], newline=""), above))
    rows = _reader(text[len(title) :], separator, strict=True)
    number = above
    try:
        header = next(rows)
        number, used = number + 1, _used(path, header)
        width = max(position for position, cell in enumerate(header) if cell.strip()) + 1
        for number, cells in enumerate(rows, above + 2):
            if not "".join(cells).strip() or cells == header:
                continue
            if "".join(cells[width:]).strip():
                raise PipelineError(
                    f"{path}, row {number}: {len(cells)} cells under a header of {width}. "
                    f"Put double quotes around a cell that contains {separator!r}."
                )
            yield number, {name: cells[at] for name, at in used.items() if at < len(cells)}
    except csv.Error as error:
        raise PipelineError(
            f"{path}, row {number + 1}: {error}. Close each quoted cell; double any quote in it."
        ) from None
