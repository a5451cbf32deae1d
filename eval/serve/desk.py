"""The model behind the server. It works on one thread, so memory is that of one request."""

import asyncio
import io
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from PIL import Image

from eval.asking import reply
from pipeline.errors import PipelineError
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import MAX_FILE_BYTES, content_key
from pipeline.runs.arguments import checked, job_for
from pipeline.runs.encoding import Features
from pipeline.runs.heat import GRADIENT, Heat, data_address
from pipeline.runs.predictor import TrainedRun

REMEMBERED_PICTURES, PREVIEW, MAP = 64, 1024, 96


class ForgottenError(PipelineError):
    """The picture has to be sent again."""


class Asked(NamedTuple):
    picture: BinaryIO | str  # an upload, or the key of an earlier one
    question: str
    choices: list[str]
    top: int
    min_confidence: float
    explain: bool


class Desk:
    def __init__(self, model: TrainedRun, name: str, min_confidence: float) -> None:
        self._model, self.min_confidence = model, min_confidence
        self._seen: OrderedDict[str, Features] = OrderedDict()
        self._thread = ThreadPoolExecutor(1)
        self.health = {"status": "ok", "run": name, "answers": len(model.vocabulary.answers)}
        # Whatever is loaded on first use is loaded now, and a run that cannot answer is refused.
        Image.new("RGB", (64, 64)).save(blank := io.BytesIO(), "PNG")
        self._thread.submit(self.ask, Asked(blank, "What is this?", [], 1, 0, False)).result()
        self._seen.clear()

    async def in_turn(self, work: Callable[[Any], dict[str, Any]], given: Any) -> dict[str, Any]:
        return await asyncio.wrap_future(self._thread.submit(work, given))

    def show(self, upload: BinaryIO) -> dict[str, Any]:
        """The key to ask by, and the picture as the model is given it: browsers read no TIFF."""
        key = self._encoded(content := _content(upload))
        try:
            picture = picture_of(content, self._model.specs[0])
        except BadImageError as error:
            raise PipelineError(f"Cannot use the image: {error}.") from None
        picture.thumbnail((PREVIEW, PREVIEW))
        return {"picture": key, "preview": data_address(picture, quality=90)}

    def ask(self, asked: Asked) -> dict[str, Any]:
        given = asked.picture
        key = given if isinstance(given, str) else self._encoded(_content(given))
        if key not in self._seen:
            raise ForgottenError("The server does not hold that picture. Send it again.")
        self._seen.move_to_end(key)
        question = checked(asked.question, asked.choices)
        (found,) = self._model.answer([(self._seen[key], question)], asked.top)
        result = reply(found, asked.min_confidence)
        if asked.explain and found.attention is not None:
            heat = Heat.of(found.attention)
            drawn = data_address(heat.layer((MAP, MAP)), compress_level=1)
            result["attention"] = {"weights": found.attention.tolist(), "image": drawn}
            result["attention"] |= {"top": heat.top, "scale": GRADIENT}
        return result

    def _encoded(self, content: bytes) -> str:
        key = content_key(content)
        if key not in self._seen:
            (seen,) = self._model.encode([job_for(content)])
            if isinstance(seen, str):
                raise PipelineError(f"Cannot use the image: {seen}.")
            self._seen[key] = seen
        self._seen.move_to_end(key)
        if len(self._seen) > REMEMBERED_PICTURES:
            self._seen.popitem(last=False)
        return key


def _content(upload: BinaryIO) -> bytes:
    if upload.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise PipelineError(f"The picture is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    upload.seek(0)
    return upload.read()
