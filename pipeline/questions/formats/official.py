"""The JSON files of VQA (v1, v2 and OK-VQA) and GQA."""

import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import PipelineError, examples
from pipeline.questions.formats.files import decode_json, read_bytes, read_json
from pipeline.questions.table import make_table
from pipeline.system.console import counted

# Typed decoding skips the keys that we do not use, and gc=False spares millions of small objects
# from the collector. Together they make this several times faster than `json.load`.


class _Question(msgspec.Struct, gc=False):
    question_id: int | str
    image_id: int | str
    question: str


class _Questions(msgspec.Struct):
    questions: list[_Question]


class _Answer(msgspec.Struct, gc=False):
    answer: str | int | float


class _Annotation(msgspec.Struct, gc=False):
    question_id: int | str
    answers: tuple[_Answer, ...]  # unlike a list, the collector stops tracking it
    answer_type: str = ""
    question_type: str = ""


class _Annotations(msgspec.Struct):
    annotations: list[msgspec.Raw]


class _GqaTypes(msgspec.Struct, frozen=True, gc=False):
    structural: str = ""
    detailed: str = ""


class _GqaQuestion(msgspec.Struct, gc=False, rename="camel"):
    image_id: int | str
    question: str
    answer: str | int | None = None
    types: _GqaTypes = _GqaTypes()


DECODED_TOGETHER = 2048
OK_VQA = re.compile(rb'OK-?VQA|"raw_answer"')
OK_VQA_BYTES = 1 << 21  # holds its whole file of val questions


def _records(path: Path) -> Callable[[int], str]:
    return lambda row: str(path) if row < 0 else f"{path}, record {row + 1}"


def read_vqa(questions_file: Path, annotations_file: Path | None) -> pa.Table:
    questions = read_json(questions_file, _Questions).questions
    # COCO's own file name, where the split is known, cannot be taken for another folder's 42.jpg.
    coco = re.search(r"mscoco_(train|val|test)(?:-dev)?(\d{4})", questions_file.name)
    prefix = f"COCO_{coco[1]}{coco[2]}_" if coco else ""
    columns = {
        "id": [str(q.question_id) for q in questions],
        "image": [
            f"{prefix}{q.image_id:012d}" if prefix and type(q.image_id) is int else str(q.image_id)
            for q in questions
        ],
        "question": [q.question for q in questions],
    }
    table = make_table(columns, _records(questions_file))
    if annotations_file is None:
        return table
    notes = _read_annotations(annotations_file)
    if not notes["id"].equals(table["id"]):
        asked, annotated = set(columns["id"]), set(notes["id"].to_pylist())
        if odd := sorted(asked ^ annotated):
            raise PipelineError(
                f"{questions_file} and {annotations_file} do not belong together: "
                f"{counted(len(odd), 'question id is', 'question ids are')} in only one of them "
                f"({examples(odd)})."
            )
        # The official scorer sums in the annotations' order.
        table = table.take(pc.index_in(notes["id"], table["id"]))
    joined = {name: notes[name] for name in notes.column_names}
    joined |= {"image": table["image"], "question": table["question"]}
    return make_table(joined, _records(annotations_file))


def _read_annotations(path: Path) -> pa.Table:
    """A few thousand at a time, so that their answers are never all Python objects at once."""
    raw, parts = read_json(path, _Annotations).annotations, []
    if not raw:
        raise PipelineError(f"{path} holds no annotations.")
    decode = partial(decode_json, shape=_Annotation, spelt=False)
    for start in range(0, len(raw), DECODED_TOGETHER):
        notes: list[_Annotation] = []
        try:
            notes.extend(map(decode, raw[start : start + DECODED_TOGETHER]))
        except ValueError as error:
            raise PipelineError(f"{path}, record {start + len(notes) + 1}: {error}.") from None
        # One list for all, because a list for each keeps the garbage collector busy.
        answers = [str(given.answer) for note in notes for given in note.answers]
        offsets = [0, *accumulate(len(note.answers) for note in notes)]
        part = {
            "id": [str(note.question_id) for note in notes],
            "answers": pa.ListArray.from_arrays(offsets, pa.array(answers, pa.string())),
            "answer_type": [note.answer_type for note in notes],
            "question_type": [note.question_type for note in notes],
        }
        parts.append(pa.table(part))
    return pa.concat_tables(parts)


def read_gqa(path: Path) -> pa.Table:
    by_id = read_json(path, dict[str, _GqaQuestion])
    questions = by_id.values()
    columns = {
        "id": list(by_id),
        "image": [str(q.image_id) for q in questions],
        "question": [q.question for q in questions],
        "answers": [[] if q.answer is None else [str(q.answer)] for q in questions],
        "answer_type": [q.types.structural for q in questions],
        "question_type": [q.types.detailed for q in questions],
    }
    return make_table(columns, _records(path))


def is_ok_vqa(questions_file: Path, annotations_file: Path | None) -> bool:
    """OK-VQA's files have VQA v1's names. Their description tells, and their answers' fields."""
    files = filter(None, (questions_file, annotations_file))
    marked = any(OK_VQA.search(read_bytes(path, OK_VQA_BYTES)) for path in files)
    return marked or bool(re.search("(?i)ok[-_]?vqa", questions_file.absolute().parent.name))
