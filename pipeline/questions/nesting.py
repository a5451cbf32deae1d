"""Records that hold their questions further in: a conversation, or a list for each picture."""

import re
from typing import Any

from pipeline.questions.batches import Batch, Numbered, Reading

ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant", "model")
IMAGE_MARK = re.compile(r"\s*<image>\s*")


def unfolded(batch: Batch, reading: Reading) -> Batch:
    """The batch with one record for each question."""
    fields = reading.fields(batch.columns)
    if (marking := fields.get(reading.roles[-1])) and (
        reading.roles[-1] != "question" or not any(map(_objects, batch.columns[marking[0]][:5]))
    ):
        return batch
    records: list[Numbered] = []
    for at, number in enumerate(batch.numbers):
        bad = batch.problems.get(at)
        inner: list[Any] = [ValueError(bad)] if bad else unfold(batch.record(at), reading)
        records += [(number, record) for record in inner]
    return Batch.of(records, unfolded=True) if records else batch


def unfold(record: dict[str, Any], reading: Reading) -> list[dict[str, Any]]:
    """Each inner record, with what the outer one says of them all. Never empty."""
    for name, value in record.items():
        if not (objects := _objects(value)):
            continue
        inner = _conversation(objects) or objects
        if reading.marks(inner[0]):
            outer = {key: cell for key, cell in record.items() if key != name}
            if len(inner) == 1 or not (ids := reading.fields(outer).get("id")):
                return [outer | one for one in inner]
            return [
                outer | {ids[0]: f"{outer[ids[0]]}-{n}"} | one for n, one in enumerate(inner, 1)
            ]
    return [record]


def _objects(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _conversation(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """LLaVA's turns, a chat's messages, or pairs of user and assistant."""
    pairs: list[dict[str, Any]] = []
    for turn in turns:
        speaker = str(turn.get("from", turn.get("role"))).strip().lower()
        said = turn.get("value", turn.get("content"))
        if "user" in turn and "assistant" in turn:
            pairs.append(_asked(turn["user"]) | {"answer": turn["assistant"]})
        elif speaker in ASKERS:
            # A later question is about the picture that an earlier message showed.
            pairs.append((pairs[-1] if pairs else {}) | _asked(said) | {"answer": None})
        elif speaker in ANSWERERS and pairs:
            pairs[-1]["answer"] = said
    return pairs


def _asked(said: Any) -> dict[str, Any]:
    if not isinstance(said, str) and (parts := _objects(said)):
        text = " ".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        shown = [part["image"] for part in parts if part.get("image")]
        return _asked(text) | ({"image": shown} if shown else {})
    return {"question": IMAGE_MARK.sub(" ", said).strip() if isinstance(said, str) else said}
