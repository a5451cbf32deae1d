"""The routes. A request's text is never taken for a path."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from starlette.applications import Starlette
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from eval.asking import typed_choices
from eval.serve.guard import FIELD_BYTES, FIELDS, Guard, Hosts
from eval.serve.model_worker import Asked, ModelWorker
from pipeline.errors import PipelineError
from pipeline.inference.arguments import checked
from pipeline.system.console import escaped

FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


def make_app(worker: ModelWorker, hosts: Hosts) -> ASGIApp:
    async def health(_: Request) -> Response:
        return JSONResponse(worker.health)

    async def info(_: Request) -> Response:
        return JSONResponse(worker.info)

    async def pictures(request: Request) -> Response:
        async with _form(request) as form:
            upload = _upload(form)
            return JSONResponse(await worker.in_turn(worker.show(upload), request.is_disconnected))

    async def ask(request: Request) -> Response:
        async with _form(request) as form:
            asked = _asked(form, worker.min_confidence)
            worker.model.check_min_confidence(asked.min_confidence)
            return JSONResponse(await worker.in_turn(worker.ask(asked), request.is_disconnected))

    routes = [
        *(
            Route(address, partial(_file, Path(__file__).with_name(name).read_bytes(), kind))
            for address, (name, kind) in FILES.items()
        ),
        Route("/api/health", health),
        Route("/api/info", info),
        Route("/api/pictures", pictures, methods=["POST"]),
        Route("/api/ask", ask, methods=["POST"]),
    ]
    faults = (HTTPException, PipelineError, ClientDisconnect, Exception)
    return Guard(Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, _fault)), hosts)


async def _file(content: bytes, kind: str, _: Request) -> Response:
    return Response(content, media_type=kind)


async def _fault(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, PipelineError | ClientDisconnect):
        return JSONResponse({"error": escaped(str(error))}, 400)
    return JSONResponse({"error": "The server failed. Its terminal says why."}, 500)


@asynccontextmanager
async def _form(request: Request) -> AsyncIterator[FormData]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise PipelineError("Send a multipart form, with the file `image` and the text `question`.")
    try:
        form = await request.form(max_files=1, max_fields=FIELDS, max_part_size=FIELD_BYTES)
    except ValueError as error:
        raise PipelineError(f"Cannot read the form ({error}).") from None
    try:
        yield form
    finally:
        await form.close()


def _upload(form: FormData) -> BinaryIO:
    if not isinstance(image := _one(form, "image"), UploadFile):
        raise PipelineError("Send the picture itself as the file `image`: curl -F image=@FILE.")
    return image.file


def _one(form: FormData, name: str) -> UploadFile | str:
    if len(values := form.getlist(name)) > 1:
        raise PipelineError(f"`{name}` was sent {len(values)} times. Send one in each request.")
    return values[0] if values else ""


def _text(form: FormData, name: str) -> str:
    return _as_text(_one(form, name), name)


def _as_text(value: UploadFile | str, name: str) -> str:
    if not isinstance(value, str):
        raise PipelineError(f"Send `{name}` as text, and not as a file.")
    return value


def _number(form: FormData, name: str, kind: Callable[[str], Any], low: int, high: int) -> Any:
    """None if it is not given."""
    if not (given := _text(form, name)):
        return None
    with suppress(ValueError):
        if low <= kind(given) <= high:
            return kind(given)
    raise PipelineError(f"`{name}` takes a number from {low} to {high:,}.")


def _asked(form: FormData, usual_confidence: float) -> Asked:
    least = _number(form, "min_confidence", float, 0, 1)
    choices = typed_choices(_as_text(value, "choices") for value in form.getlist("choices"))
    return Asked(
        _text(form, "picture") if "picture" in form and "image" not in form else _upload(form),
        checked(_text(form, "question"), choices),
        _number(form, "top", int, 1, 100_000) or 5,
        usual_confidence if least is None else least,
        _text(form, "explain").lower() not in ("", "0", "false"),
    )
