"""Records that hold their questions further in: a conversation, or a list for each picture."""

import re
from typing import Any

from pipeline.questions.cells import said_in
from pipeline.questions.formats.batches import Batch, Numbered, Reading

ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant", "model")
IMAGE_MARK = re.compile(r"\s*<image>\s*")
IMAGE_TAG = re.compile(r"(?:Picture [0-9]+: ?)?<img>([^<]*)</img>")  # Qwen-VL's
IMAGE_KEYS = ("image", "image_url", "url", "path", "source", "base64")  # of a message's part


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
        outer = {key: cell for key, cell in record.items() if key != name}
        inner = _completed(_conversation(objects, reading.earlier), name, outer, reading) or objects
        if reading.marks(inner[0]):
            if len(inner) == 1 or not (ids := reading.fields(outer).get("id")):
                return [outer | one for one in inner]
            return [
                outer | {ids[0]: f"{outer[ids[0]]}-{n}"} | one for n, one in enumerate(inner, 1)
            ]
    return [record]


def _objects(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _conversation(turns: list[dict[str, Any]], latest_only: bool) -> list[dict[str, Any]]:
    """LLaVA's turns, a chat's messages, or pairs of user and assistant."""
    pairs: list[dict[str, Any]] = []
    for turn in turns:
        speaker = str(turn.get("from", turn.get("role"))).strip().lower()
        said = turn.get("value", turn.get("content"))
        if "user" in turn and "assistant" in turn:
            pairs.append(_asked(turn["user"]) | {"answer": turn["assistant"]})
        elif speaker in ASKERS:
            # A later question is about the pictures that earlier messages showed.
            earlier, asked = pairs[-1] if pairs else {}, _asked(said)
            shown = [
                *earlier.get("image", ()),
                *asked.get("image", ()),
                *(turn.get("images") or ()),
            ]
            if latest_only and "image" in asked:
                shown = asked["image"]
            if earlier and not earlier["question"] and earlier["answer"] is None:
                pairs.pop()  # that message only showed the picture
            pairs.append(asked | ({"image": shown} if shown else {}) | {"answer": None})
        elif speaker in ANSWERERS and pairs:
            pairs[-1]["answer"] = said_in(said)
    return pairs


def _completed(
    pairs: list[dict[str, Any]], name: str, outer: dict[str, Any], reading: Reading
) -> list[dict[str, Any]]:
    """A prompt ends with a question, and another field, such as `completion`, holds the reply."""
    if not pairs:
        return pairs
    names = {"question": name} if reading.columns.get("question") == name else {}
    if pairs[-1]["answer"] is None and (reply := reading.fields(outer).get("answer")):
        pairs[-1]["answer"] = outer[reply[0]]
        names["answer"] = reply[0] if "answer" in reading.columns else "answer"
    return [{names.get(role, role): cell for role, cell in pair.items()} for pair in pairs]


def _asked(said: Any) -> dict[str, Any]:
    shown = []
    if parts := _objects(said):
        said = said_in(parts)
        pictures = (part for part in parts if "image" in str(part.get("type") or "image"))
        shown = [next(filter(None, map(part.get, IMAGE_KEYS)), None) for part in pictures]
    if isinstance(said, str):
        shown += IMAGE_TAG.findall(said)
        said = IMAGE_MARK.sub(" ", IMAGE_TAG.sub(" ", said)).strip()
    return {"question": said} | ({"image": list(filter(None, shown))} if any(shown) else {})
