"""Any file of records as the one table: a user's own, and every published layout but VQA's."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.errors import PipelineError, examples
from pipeline.questions.cells import embedded_in, label_of
from pipeline.questions.column_roles import ColumnRoles
from pipeline.questions.columns import name_key
from pipeline.questions.formats.batches import Reading
from pipeline.questions.table import make_table

LABELS = ("split", "group", "answer_type", "question_type")
ANNOTATED = ("id", "answer")


def read_table(
    path: Path, annotations: Path | None, reading: Reading, folder: str
) -> tuple[pa.Table, bool]:
    """The table, and whether its ids are only numbers from 1, which pass over empty rows."""
    roles = ColumnRoles.read(path, reading)
    found: dict[str, list[Any]] = {
        "image": roles.images(folder),
        "question": roles.questions(),
        "answers": roles.answers(),
        "row": list(roles.batch.numbers),
    }
    found |= {
        role: roles.column(role, label_of) for role in ("id", *LABELS) if role in roles.fields
    }
    if path.suffix.lower() == ".parquet":
        cells = zip(roles.column("image", embedded_in), roles.batch.numbers, strict=True)
        found["image_name"] = [e.path or f"{path.name}#{row - 1}" if e else "" for e, row in cells]
    if roles.fields.keys() & {"choices", "numbered"}:
        found["choices"] = roles.choices()
        found["offered"] = [row.texts for row in roles.offered]
        found["labels"] = [row.labels for row in roles.offered]
    roles.check()
    if annotations is not None:
        _join(
            found,
            path,
            ColumnRoles.read(
                annotations, Reading(reading.columns, roles=ANNOTATED, earlier=reading.earlier)
            ),
        )
    # LLaVA's id may be the picture's, and an index may count within one picture.
    loose = roles.batch.unfolded or name_key(roles.fields.get("id", ("",))[0]) == "questionindex"
    numbered = "id" not in found or (loose and len(set(found["id"])) < len(roles))
    if numbered:
        found["id"] = [str(number) for number in range(1, len(roles) + 1)]
    elif set(found["image"]) <= {"image.png", ""} and "choices" in found:
        # ScienceQA gives every picture this name, in a folder named by the question's id.
        found["image"] = [
            i and f"{key}/{i}" for key, i in zip(found["id"], found["image"], strict=True)
        ]
    try:
        return make_table(found, roles.where), numbered
    except UnicodeEncodeError as error:
        raise PipelineError(f"{path} holds half a character: {error.object[:60]!a}.") from None


def _join(found: dict[str, list[Any]], path: Path, notes: ColumnRoles) -> None:
    """Take the answers and their types from a second file, by the questions' ids."""
    if "id" not in found:
        raise PipelineError(
            f"{path} has no question ids by which to find its answers in {notes.path}. "
            "Name their field with --columns id=FIELD."
        )
    ids = notes.column("id", label_of)
    answers: dict[str, list[str]] = {key: [] for key in found["id"]}
    if odd := sorted(set(ids) - answers.keys()):
        raise PipelineError(
            f"{path} and {notes.path} do not belong together: {len(odd):,} question ids are only "
            f"in the second ({examples(odd)})."
        )
    for key, given in zip(ids, notes.answers(), strict=True):
        answers[key] += given
    found["answers"] = [answers[key] for key in found["id"]]
    for role in (notes.fields.keys() & LABELS) - found.keys():
        labels = dict(zip(ids, notes.column(role, label_of), strict=True))
        found[role] = [labels.get(key, "") for key in found["id"]]
    notes.check()
