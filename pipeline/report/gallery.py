"""A sample of a run's answers, each with its picture and where the model looked."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.encoders.spec import Extraction
from pipeline.inference.evaluation import Evaluation
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import Reader, source_of
from pipeline.questions.formats.memory import held_picture
from pipeline.report.analysis import counted
from pipeline.report.heat import Heat, data_address
from pipeline.system.console import say
from pipeline.system.hashes import content_key

CARDS, THUMBNAIL = 240, 224  # these keep the page under 10 MB
TOGETHER, SEED = 16, 0


def gallery(done: Evaluation, folder: Path | None) -> list[dict[str, Any]]:
    """A random sample, as evenly right and wrong as the split allows."""
    order = np.random.default_rng(SEED).permutation(len(done.scores))
    is_right = done.scores[order] > 0
    turn = np.where(is_right, np.cumsum(is_right), np.cumsum(~is_right))
    rows, image_of = order[np.argsort(turn, kind="stable")[:CARDS]], done.located.images.of_question
    reader, cards = Reader(), {}
    thumbnail = lru_cache(1)(lambda number: _thumbnail(done, number, folder, reader))
    by_picture = rows[np.argsort(image_of[rows], kind="stable")]
    for some in np.array_split(by_picture, -(-len(rows) // TOGETHER)):
        records = done.split.table.take(some).to_pylist()
        explained = done.model.explain_rows(done.inputs, some, 1)
        for row, record, explanation in zip(some, records, explained, strict=True):
            picture, heat = thumbnail(image_of[row]), None
            if picture is not None and explanation.attention is not None:
                heat = Heat.of(explanation.attention)
                picture = heat.over(picture)
            cards[row] = record | {
                "answer": done.answers[row],
                "confidence": float(done.confidence[row]),
                "score": 100 * done.scores[row],
                "expected": counted(record["answers"])[:10],
                "picture": picture and data_address(picture, quality=70),
                "top": heat and heat.top,
            }
    lacking = not all(card["picture"] for card in cards.values())
    if lacking and isinstance(done.stores[0].identity, Extraction):
        say("Some pictures were not found. If their folder has moved, name it with --images.")
    return [cards[row] for row in rows]


def _thumbnail(
    done: Evaluation, number: int, folder: Path | None, reader: Reader
) -> Image.Image | None:
    """None unless the very picture that was extracted can be found."""
    store, name = done.stores[0], done.located.images.names[number]
    if not isinstance(store.identity, Extraction):
        return None
    given = [] if folder is None else [folder.parent if folder.is_file() else folder]
    places = [(origin, name) for origin in [*given, store.folder_of(name)]]
    if held := held_picture(done.data.anchor, store.index[name].key):
        places.append((held.parent, held.name))
    for origin, file in places:
        with suppress(BadImageError):
            content = reader.read(source_of(origin, file))
            if content_key(content) == store.index[name].key:
                picture = picture_of(content, store.identity)
                picture.thumbnail((THUMBNAIL, THUMBNAIL))
                return picture
    return None
