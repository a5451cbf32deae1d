"""Results files, in the form that each data set's server takes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, examples
from pipeline.questions.sources import as_text, read_json, whole
from pipeline.questions.table import Split
from pipeline.system.files import write_bytes

# The keys of a question's id and of its answer.
KEYS = {
    "vqa": ("question_id", "answer"),
    "table": ("question_id", "answer"),
    "vizwiz": ("image", "answer"),
    "gqa": ("questionId", "prediction"),
}
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


def write_results(path: Path, split: Split, answers: Sequence[str]) -> None:
    id_key, answer_key = KEYS[split.kind]
    ids = split.table["id"].to_pylist()
    if id_key == "question_id" and all(map(PLAIN_INTEGER.fullmatch, ids)):
        ids = list(map(int, ids))
    records = [{id_key: i, answer_key: answer} for i, answer in zip(ids, answers, strict=True)]
    write_bytes(path, json.dumps(records).encode())


def read_results(path: Path, split: Split) -> list[str]:
    return align(read_json(path, list), split, str(path))


def align(
    results: Mapping[Any, Any] | Iterable[Mapping[str, Any]], split: Split, source: str
) -> list[str]:
    """The answers in the split's order. There must be exactly one for each of its questions."""
    id_key, answer_key = KEYS[split.kind]
    if isinstance(results, Mapping):
        results = [{id_key: key, answer_key: answer} for key, answer in results.items()]
    answers: dict[str, str] = {}
    for number, record in enumerate(results, 1):
        try:
            key, answer = whole(as_text(record[id_key])), as_text(record[answer_key])
        except (KeyError, TypeError):
            raise PipelineError(
                f"{source}, record {number}: expected '{id_key}' and '{answer_key}', each text "
                f"or a number, and found {str(record)[:100]}."
            ) from None
        if key in answers:
            raise PipelineError(f"{source}, record {number}: question {key} is answered twice.")
        answers[key] = answer
    ids = split.table["id"].to_pylist()
    missing = [key for key in ids if key not in answers]
    if missing or len(answers) != len(ids):
        extra = sorted(answers.keys() - set(ids))
        found = {"missing": missing, "not in the split": extra}
        problems = [
            f"{len(keys):,} {how} ({examples(keys)})" for how, keys in found.items() if keys
        ]
        raise PipelineError(
            f"{source} must answer exactly the {len(ids):,} questions of '{split.name}': "
            f"{'; '.join(problems)}. Check --split and --data."
        )
    return [answers[key] for key in ids]
