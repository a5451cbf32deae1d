"""A sample of a run's answers, each with its picture and where the model looked."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.encoders.spec import Extraction
from pipeline.inference.evaluation import Answered, Evaluation
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import Reader, source_of
from pipeline.questions.formats.memory import held_picture
from pipeline.questions.spellings import tally
from pipeline.report.analysis import Confusion
from pipeline.report.heat import Heat, data_address
from pipeline.system.console import say
from pipeline.system.hashes import content_key

CARDS, PIXELS, MAP_PIXELS = 240, 384, 56  # these keep the pictures under about 10 MB
EXAMPLES = 2  # of each confusion, at least
TOGETHER, SEED = 16, 0


def gallery(done: Answered, confusions: Sequence[Confusion]) -> list[dict[str, Any]]:
    """Examples of each confusion, in a random sample as evenly right and wrong as can be."""
    order = np.random.default_rng(SEED).permutation(len(done.scores))
    is_needed = np.isin(order, [row for one in confusions for row in one.rows[:EXAMPLES]])
    order = order[np.argsort(~is_needed, kind="stable")]
    is_right = done.scores[order] > 0
    turn = np.where(is_right, np.cumsum(is_right), np.cumsum(~is_right))
    rows, image_of = order[np.argsort(turn, kind="stable")[:CARDS]], done.located.images.of_question
    confusion_of = {row: at for at, one in enumerate(confusions) for row in one.rows}
    reader, cards = Reader(), {}
    picture = lru_cache(1)(lambda number: _picture(done, number, reader))
    by_picture = rows[np.argsort(image_of[rows], kind="stable")]
    for some in np.array_split(by_picture, -(-len(rows) // TOGETHER)):
        records = done.split.table.take(some).to_pylist()
        for row, record, heat in zip(some, records, _maps(done, some), strict=True):
            shown = picture(image_of[row])
            cards[row] = record | {
                "answer": done.answers[row],
                "confidence": float(done.confidence[row]),
                "score": 100 * done.scores[row],
                "expected": tally(record["answers"])[:10],
                "confusion": confusion_of.get(row, ""),
                "picture": shown,
                "map": shown and heat and data_address(heat.layer((MAP_PIXELS, MAP_PIXELS))),
                "top": shown and heat and heat.top,
            }
    lacking = not all(card["picture"] for card in cards.values())
    if lacking and isinstance(done.run.first.manifest.identity, Extraction):
        say("Some pictures were not found. If their folder has moved, name it with --images.")
    return [cards[row] for row in rows]


def _maps(done: Answered, rows: NDArray) -> list[Heat | None]:
    """They take stored features."""
    if not isinstance(done, Evaluation):
        return [None] * len(rows)
    explained = done.model.explain_rows(done.inputs, rows, 1)
    return [None if one.attention is None else Heat.of(one.attention) for one in explained]


def _picture(done: Answered, number: int, reader: Reader) -> str | None:
    """None unless the very picture that was answered about can be found."""
    spec = done.stores[0].identity if isinstance(done, Evaluation) else done.model.specs[0]
    if not isinstance(spec, Extraction):
        return None
    entry = done.pictures.index[name := done.located.images.names[number]]
    places = [source_of(entry.origin, name)]
    if held := held_picture(done.data.anchor, entry.key):
        places.append(source_of(held.parent, held.name))
    for place in places:
        with suppress(BadImageError):
            if content_key(content := reader.read(place)) == entry.key:
                picture = picture_of(content, spec)
                picture.thumbnail((PIXELS, PIXELS))
                return data_address(picture, quality=65)
    return None
