"""The model behind the server. It works on one step at a time, so memory is that of one request.

A long request is many short steps, and waits its turn for each, so that it starves no other.
"""

import asyncio
import io
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eval.asking import reply
from eval.info import facts
from eval.serve.guard import STOPPING
from pipeline.errors import PipelineError
from pipeline.inference import evidence
from pipeline.inference.arguments import Question, job_for
from pipeline.inference.encoding import Features
from pipeline.inference.predictor import TrainedRun
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import MAX_FILE_BYTES
from pipeline.report.heat import GRADIENT, Heat, data_address
from pipeline.system.hashes import content_key

REMEMBERED_PICTURES, MAPPED_PICTURES, PREVIEW, MAP = 64, 8, 1024, 96
CHOICES_PER_STEP, PICTURES_PER_STEP = 2, 6

Steps = Iterator[dict[str, Any] | None]  # None after each step, and then the reply


class Asked(NamedTuple):
    picture: BinaryIO | str  # an upload, or the key of an earlier one
    question: Question
    top: int = 1
    min_confidence: float = 0.0
    explain: bool = False


@dataclass
class Held:
    """What is remembered of an upload."""

    features: Features
    small: Image.Image | None = None  # for a map, once one may be wanted
    covered: list[Features] = field(default_factory=list)  # as many as have been encoded


class ModelWorker:
    def __init__(self, model: TrainedRun, name: str, min_confidence: float) -> None:
        self.model, self.min_confidence, self.is_stopping = model, min_confidence, False
        self._held: OrderedDict[str, Held] = OrderedDict()
        self._thread, self._turn = ThreadPoolExecutor(1), asyncio.Lock()
        self.health = {"status": "ok", "run": name, "answers": len(model.vocabulary.answers)}
        self.health |= {"calibrated": model.calibrated, "max_bytes": MAX_FILE_BYTES}
        self.info = model.info() | {"data": None}  # the server's paths are not its clients' to see
        self.info["facts"] = [*facts(self.info)]
        # Whatever is loaded on first use is loaded now, and a run that cannot answer is refused.
        Image.new("RGB", (64, 64)).save(blank := io.BytesIO(), "PNG")
        self._thread.submit(list, self.ask(Asked(blank, Question("What is this?")))).result()
        self._held.clear()

    async def in_turn(
        self, steps: Steps, has_left: Callable[[], Awaitable[bool]]
    ) -> dict[str, Any]:
        """Nothing is computed for a client that `has_left`, or once the server is stopping."""
        await has_left()  # uvicorn stops watching a connection after a large body, until asked
        while True:
            async with self._turn:  # first come, first served
                if self.is_stopping:
                    raise HTTPException(503, STOPPING)
                if await has_left():
                    raise ClientDisconnect
                if result := await asyncio.wrap_future(self._thread.submit(next, steps)):
                    return result

    def show(self, upload: BinaryIO) -> Steps:
        """The key to ask by, and the picture as the model is given it: browsers read no TIFF."""
        key = self._encoded(content := _content(upload))
        picture = self._decoded(content, self._held[key])
        picture.thumbnail((PREVIEW, PREVIEW))
        yield {"picture": key, "preview": data_address(picture, quality=90)}

    def ask(self, asked: Asked) -> Steps:
        model, given, question = self.model, asked.picture, asked.question
        key = given if isinstance(given, str) else self._encoded(_content(given))
        explains = asked.explain and any(model.encoders)
        if (held := self._held.get(key)) and explains and not (held.small or given == key):
            self._decoded(_content(given), held)  # type: ignore[arg-type]
        if held is None or (explains and held.small is None):
            raise HTTPException(410, "The server does not hold that picture. Send it again.")
        self._held.move_to_end(key)
        numbers = model.vocabulary.answer_numbers(question.choices)
        new = [text for text, number in zip(question.choices, numbers, strict=True) if number < 0]
        # Reading a new choice is slow, and is remembered.
        for start in range(CHOICES_PER_STEP, len(new), CHOICES_PER_STEP):
            some = Question(question.text, new[start : start + CHOICES_PER_STEP])
            model.answer([(held.features, some)], 1)
            yield None
        (found,) = model.answer([(held.features, question)], asked.top)
        result = reply(found, asked.min_confidence)
        if explains:
            result["attention"] = yield from self._map(held, question, found.answers[0].answer)
        yield result

    def _map(self, held: Held, question: Question, answer: str) -> Generator[None, None, dict]:
        assert held.small is not None
        for old in [one for one in self._held.values() if one.covered][:-MAPPED_PICTURES]:
            old.covered = []
        copies, covered, chances = evidence.covered_copies(held.small), held.covered, list[float]()
        while len(covered) < len(copies):
            covered += evidence.encoded(self.model, [copies[len(covered)]])
            yield None
        for start in range(0, len(covered), PICTURES_PER_STEP):
            some = covered[start : start + PICTURES_PER_STEP]
            chances += evidence.chances(self.model, some, question, answer)
            yield None
        drops = evidence.drops(chances)
        heat = Heat.of_drops(drops)
        return {
            "weights": evidence.shares(drops).tolist(),
            "drop": float(drops.max()),
            "image": data_address(heat.layer((MAP, MAP)), compress_level=1),
            "top": heat.top,
            "scale": GRADIENT,
        }

    def _decoded(self, content: bytes, held: Held) -> Image.Image:
        try:
            picture = picture_of(content, self.model.specs[0])
        except BadImageError as error:
            raise PipelineError(f"Cannot use the image: {error}.") from None
        held.small = evidence.as_seen(picture, self.model.specs)
        return picture

    def _encoded(self, content: bytes) -> str:
        key = content_key(content)
        if key not in self._held:
            self._held[key] = Held(evidence.encoded(self.model, [job_for(content)])[0])
        self._held.move_to_end(key)
        if len(self._held) > REMEMBERED_PICTURES:
            self._held.popitem(last=False)
        return key


def _content(upload: BinaryIO) -> bytes:
    upload.seek(0)
    return upload.read()
