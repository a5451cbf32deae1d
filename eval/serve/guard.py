"""Which requests are let in. Any page that a user visits can send some to their own machine."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.pictures.sources import MAX_FILE_BYTES

FIELD_BYTES, FIELDS = 1 << 16, 8
MAX_BODY_BYTES = MAX_FILE_BYTES + FIELDS * FIELD_BYTES
TOO_LARGE = f"The picture is larger than the limit of {MAX_FILE_BYTES:,} bytes."
OWN = ("same-origin", "none")  # what a browser says of our own page, and of a typed address
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Hosts(NamedTuple):
    """Another site can point its own name at this machine, so only known names are answered."""

    names: frozenset[str]
    is_open: bool  # whether it listens beyond loopback

    @classmethod
    def of(cls, address: str, names: Iterable[str]) -> "Hosts":
        is_open = not ip_address(address).is_loopback
        known = {"localhost", *names, *([socket.gethostname()] if is_open else [])}
        return cls(frozenset(filter(None, map(_name_in, known))), is_open)

    def admit(self, header: str) -> bool:
        name = _name_in(header)
        with suppress(ValueError):
            return ip_address(name).is_loopback or self.is_open  # no site can rebind a number
        return name in self.names


def _name_in(host: str) -> str:
    with suppress(ValueError):
        if not set(host) & set("@/\\?#"):
            return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    return ""


class Guard:
    def __init__(self, app: ASGIApp, hosts: Hosts) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if refusal := self._refusal(scope):
            await JSONResponse({"error": refusal[1]}, refusal[0])(scope, receive, marked)
        else:
            await self._app(scope, counted, marked)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._hosts.admit(host):
            return 403, "This server does not go by that name. Start it with --allow-host NAME."
        is_foreign = origin is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
        )
        is_link = (scope["method"], scope["path"]) == ("GET", "/")
        if is_foreign or (headers.get("sec-fetch-site", "none") not in OWN and not is_link):
            return 403, "Pages of other sites may not use this server."
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, TOO_LARGE
        return None
