"""The model behind the server. It works on one request at a time, so memory is that of one."""

import asyncio
import io
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eval.asking import reply
from eval.serve.guard import STOPPING
from pipeline.errors import PipelineError
from pipeline.inference.arguments import Question, job_for
from pipeline.inference.encoding import Features
from pipeline.inference.predictor import TrainedRun
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import MAX_FILE_BYTES
from pipeline.report.heat import GRADIENT, Heat, data_address
from pipeline.system.hashes import content_key

REMEMBERED_PICTURES, PREVIEW, MAP = 64, 1024, 96


class Asked(NamedTuple):
    picture: BinaryIO | str  # an upload, or the key of an earlier one
    question: Question
    top: int = 1
    min_confidence: float = 0.0
    explain: bool = False


class ModelWorker:
    def __init__(self, model: TrainedRun, name: str, min_confidence: float) -> None:
        self.model, self.min_confidence, self.is_stopping = model, min_confidence, False
        self._features: OrderedDict[str, Features] = OrderedDict()
        self._thread, self._turn = ThreadPoolExecutor(1), asyncio.Lock()
        self.health = {"status": "ok", "run": name, "answers": len(model.vocabulary.answers)}
        self.health |= {"calibrated": model.calibrated, "max_bytes": MAX_FILE_BYTES}
        # Whatever is loaded on first use is loaded now, and a run that cannot answer is refused.
        Image.new("RGB", (64, 64)).save(blank := io.BytesIO(), "PNG")
        self._thread.submit(self.ask, Asked(blank, Question("What is this?"))).result()
        self._features.clear()

    async def in_turn(
        self,
        work: Callable[[Any], dict[str, Any]],
        given: Any,
        has_left: Callable[[], Awaitable[bool]],
    ) -> dict[str, Any]:
        """Nothing is computed for a client that `has_left`, or once the server is stopping."""
        await has_left()  # uvicorn stops watching a connection after a large body, until asked
        async with self._turn:
            if self.is_stopping:
                raise HTTPException(503, STOPPING)
            if await has_left():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._thread.submit(work, given))

    def show(self, upload: BinaryIO) -> dict[str, Any]:
        """The key to ask by, and the picture as the model is given it: browsers read no TIFF."""
        key = self._encoded(content := _content(upload))
        try:
            picture = picture_of(content, self.model.specs[0])
        except BadImageError as error:
            raise PipelineError(f"Cannot use the image: {error}.") from None
        picture.thumbnail((PREVIEW, PREVIEW))
        return {"picture": key, "preview": data_address(picture, quality=90)}

    def ask(self, asked: Asked) -> dict[str, Any]:
        given = asked.picture
        key = given if isinstance(given, str) else self._encoded(_content(given))
        if key not in self._features:
            raise HTTPException(410, "The server does not hold that picture. Send it again.")
        self._features.move_to_end(key)
        (found,) = self.model.answer([(self._features[key], asked.question)], asked.top)
        result = reply(found, asked.min_confidence)
        if asked.explain and found.attention is not None:
            heat = Heat.of(found.attention)
            drawn = data_address(heat.layer((MAP, MAP)), compress_level=1)
            result["attention"] = {"weights": found.attention.tolist(), "image": drawn}
            result["attention"] |= {"top": heat.top, "scale": GRADIENT}
        return result

    def _encoded(self, content: bytes) -> str:
        key = content_key(content)
        if key not in self._features:
            (features,) = self.model.encode([job_for(content)])
            if isinstance(features, str):
                raise PipelineError(f"Cannot use the image: {features}.")
            self._features[key] = features
        self._features.move_to_end(key)
        if len(self._features) > REMEMBERED_PICTURES:
            self._features.popitem(last=False)
        return key


def _content(upload: BinaryIO) -> bytes:
    upload.seek(0)
    return upload.read()
