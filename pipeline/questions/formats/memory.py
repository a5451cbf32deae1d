"""Rows that a Python caller holds in memory.

They are saved as JSON Lines, and read like any file. So a run can find them again, and so can
another process. Pictures inside them become files, which the rows name by their content.
"""

import base64
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from pipeline.errors import PipelineError
from pipeline.questions.cells import BASE64
from pipeline.questions.columns import parse_columns
from pipeline.questions.formats.batches import Reading
from pipeline.questions.formats.files import extension
from pipeline.questions.formats.parquet import arrow_records
from pipeline.questions.formats.records import EXTENSIONS
from pipeline.questions.matching import CONTENT
from pipeline.questions.splits import split_in, split_name
from pipeline.system.hashes import content_key

ROWS, PICTURES = "rows-from-python", "pictures"
ROWS_AT_ONCE = 64
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
TAKES = (
    "a path, a list of dicts, a data frame, a Hugging Face data set, or a dict of those by split"
)


class Saved(NamedTuple):
    data: Any  # for `find_data`
    pictures: Path | None = None  # the folder of those that the rows held


@contextmanager
def saved_rows(
    data: Any,
    columns: str | Mapping[str, object] | None = None,
    run: Path | None = None,
    pictures: bool = True,
) -> Iterator[Saved]:
    """Paths pass through. Rows are kept in the `run`'s folder, or else until the block ends.

    Without `pictures`, those inside the rows are only named, which is enough to find them in a
    store.
    """
    if isinstance(data, list) and not data:
        raise PipelineError("data= is an empty list, so there are no questions.")
    if isinstance(data, Iterator) and not hasattr(data, "schema"):  # rows, or a folder's glob
        first = list(islice(data, 1))
        data = [*first, *data] if first and _is_paths(first) else chain(first, data)
    if data is None or _is_paths(data):
        yield Saved(data)
        return
    reading = Reading(parse_columns(columns))
    tables = dict(data) if _is_by_split(data, reading) else {"": data}
    if run is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield _save(tables, reading, Path(scratch, ROWS), pictures)[0]
        return
    before = set((run / ROWS).glob("*"))
    saved, folder = _save(tables, reading, run / ROWS, pictures)
    try:
        yield saved
    except PipelineError:
        # A refused call leaves no copy behind, unless a run has come to need it.
        needed = any(folder.name.encode() in file.read_bytes() for file in run.rglob("run.json"))
        if folder not in before and not needed:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
        raise


def are_same_rows(first: Path, second: Path) -> bool:
    """Whether two files were saved from equal rows: their folder is named by its content."""
    return first.parts[-3:-2] == (ROWS,) and first.parts[-3:] == second.parts[-3:]


def held_picture(rows: Path, key: str) -> Path | None:
    """The file of the picture with this content, if it was saved with these rows."""
    files = (rows.parent / PICTURES / f"{key}.{suffix}" for suffix in ("jpg", "png"))
    return next(filter(Path.is_file, files), None)


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_paths(data: Any) -> bool:
    """What `find_data` takes as it is."""
    if isinstance(data, Mapping):
        return all(
            _is_path(paths) or (_is_paths(paths) and (split_in(str(key)) or _name_tables(paths)))
            for key, paths in data.items()
        )
    if isinstance(data, list | tuple):
        return all(
            _is_path(item)
            or (isinstance(item, list | tuple) and len(item) == 2 and _is_path(item[1]))
            for item in data
        )
    return _is_path(data)


def _name_tables(paths: Iterable[Any]) -> bool:
    with suppress(OSError, TypeError):  # a cell may be too long for a path, or no text at all
        return all(extension(Path(p)) in EXTENSIONS or Path(p).is_dir() for p in paths)
    return False


def _is_by_split(data: Any, reading: Reading) -> bool:
    """A mapping holds either a table for each split, or a list for each column."""
    if not isinstance(data, Mapping) or reading.fields(map(str, data)):
        return False
    is_column = (isinstance(cells, list | np.ndarray) for cells in data.values())
    return any(map(split_in, map(str, data))) or not any(is_column)


def _save(
    tables: Mapping[str, Any], reading: Reading, home: Path, pictures: bool
) -> tuple[Saved, Path]:
    home.mkdir(parents=True, exist_ok=True)
    digest, names = hashlib.sha256(), dict[str, str]()
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
        (partial := Path(scratch, "rows")).mkdir()
        writer = _Writer(reading, partial / PICTURES if pictures else None)
        for split, table in tables.items():
            if _is_path(table) or (isinstance(table, list | tuple) and table and _is_paths(table)):
                continue
            word = "".join(c if c.isalnum() else "-" for c in split_name(str(split)))
            name = f"{word or 'rows'}.jsonl"  # `dev` and `validation` would both be val.jsonl
            names[split] = f"{len(names)}-{name}" if name in names.values() else name
            digest.update(names[split].encode())
            with (partial / names[split]).open("wb") as file:
                for line in writer.lines(table):
                    digest.update(line)
                    file.write(line)
        folder = home / digest.hexdigest()[:16]
        try:
            partial.rename(folder)
        except OSError:  # it is there already, and gains whatever it has lost
            for lost in (f for f in partial.rglob("*") if f.is_file()):
                if not (kept := folder / lost.relative_to(partial)).exists():
                    kept.parent.mkdir(exist_ok=True)
                    lost.replace(kept)
    paths = {**tables, **{split: folder / name for split, name in names.items()}}
    held = folder / PICTURES if (folder / PICTURES).is_dir() else None
    return Saved(paths.get("", paths), held), folder


def records_of(table: Any) -> Iterable[Any]:
    library = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    if "datasets" in library:  # as Arrow, its pictures stay the bytes of their files
        schema = table.features and table.features.arrow_schema
        batches = table.with_format("arrow").iter(ROWS_AT_ONCE)
        return chain.from_iterable(arrow_records(b, schema or b.schema) for b in batches)
    if "polars" in library:
        table = table.lazy().collect()
    is_pandas = "pandas" in library and getattr(table, "ndim", 0) == 2
    if is_pandas:  # Arrow would lose an index that counts evenly, such as the questions' ids
        named = [name for name in table.index.names if name and name not in table.columns]
        table = (table.reset_index(named) if named else table).reset_index(drop=True)
    try:
        if isinstance(table, Mapping):
            columns = (c.to_pylist() if hasattr(c, "to_pylist") else c for c in table.values())
            return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
        if isinstance(table, list | tuple | Iterator) and not hasattr(table, "schema"):
            return table
        arrow = pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        if is_pandas:  # its cells are of mixed types, or are pictures
            return table.to_dict("records")
        raise PipelineError(
            f"data= takes {TAKES}. This {type(table).__name__} is no table: {error}"
        ) from None
    batches = arrow.to_batches(ROWS_AT_ONCE)
    return chain.from_iterable(arrow_records(batch, arrow.schema) for batch in batches)


class _Writer:
    def __init__(self, reading: Reading, pictures: Path | None) -> None:
        self._reading, self._pictures = reading, pictures

    def lines(self, table: Any) -> Iterator[bytes]:
        for number, record in enumerate(records_of(table), 1):
            if not isinstance(record, Mapping):
                raise PipelineError(
                    f"data= takes {TAKES}. Its row {number} is a {type(record).__name__}."
                )
            # Masks and sound in other columns are not the question's picture.
            image = self._reading.fields(map(str, record)).get("image")
            try:
                cells = {
                    str(name): self._plain(cell, not image or str(name) in image)
                    for name, cell in record.items()
                }
                yield msgspec.json.encode(cells) + b"\n"
            except (OSError, TypeError, ValueError, RecursionError) as error:
                raise PipelineError(f"Cannot save row {number} of data=: {error}.") from None

    def _plain(self, cell: Any, keep: bool) -> Any:
        if isinstance(cell, str) and (found := BASE64.match(cell)):
            cell = base64.b64decode(cell.removeprefix(found[1] or "") + "==")
        if cell is None or type(cell) in (str, int, float, bool):
            return cell
        if isinstance(cell, Mapping):
            if cell.get("bytes"):
                return self._plain(cell["bytes"], keep)
            # Hugging Face gives a picture that lies on disk by its path alone.
            if keep and "bytes" in cell and Path(cell.get("path") or "").is_file():
                return self._picture(Path(cell["path"]).read_bytes())
            return {str(name): self._plain(inner, keep) for name, inner in cell.items()}
        if isinstance(cell, bytes | bytearray | Image.Image) or getattr(cell, "ndim", 0) > 1:
            return self._picture(_encoded(cell)) if keep else None
        if isinstance(cell, np.floating):
            return float(str(cell))  # a float32's 0.1 would widen to 0.10000000149
        if hasattr(cell, "tolist"):
            return self._plain(cell.tolist(), keep)
        if isinstance(cell, list | tuple | set):
            items = sorted(cell, key=str) if isinstance(cell, set) else cell
            return [self._plain(item, keep) for item in items]
        if type(cell).__name__ in ("NAType", "NaTType"):
            return None
        return str(cell).removesuffix(" 00:00:00")  # pandas holds a date as its midnight

    def _picture(self, content: bytes) -> str:
        key = content_key(content)
        if self._pictures is not None:
            self._pictures.mkdir(exist_ok=True)
            # Pictures are decoded by their content. The suffix only has the file listed.
            suffix = "jpg" if content.startswith(b"\xff\xd8") else "png"
            (self._pictures / f"{key}.{suffix}").write_bytes(content)
        return CONTENT + key


def _encoded(picture: Any) -> bytes:
    if isinstance(picture, bytes | bytearray):
        return bytes(picture)
    if not isinstance(picture, Image.Image):
        picture = Image.fromarray(np.asarray(picture))
    # A picture that is still its file's is the same one in a store that was made from that file.
    if name := getattr(picture, "filename", None):
        with suppress(OSError), Image.open(name) as stored:
            is_unread = bool(getattr(picture, "tile", None)) and picture.size == stored.size
            if not picture.tell() and (is_unread or stored.tobytes() == picture.tobytes()):
                return Path(name).read_bytes()
    content, exif = io.BytesIO(), Image.Exif()
    if turned := picture.getexif().get(ExifTags.Base.Orientation):
        exif[ExifTags.Base.Orientation] = turned
    form = "PNG" if picture.mode in PNG_MODES else "TIFF"
    picture.save(content, form, compress_level=1, **({"exif": exif} if exif else {}))
    return content.getvalue()
