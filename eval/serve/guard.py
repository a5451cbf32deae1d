"""Which requests are let in. Any page that a user visits can send some to their own machine."""

import asyncio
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

from eval.asking import MOST_CHOICES
from pipeline.errors import PipelineError
from pipeline.pictures.sources import MAX_FILE_BYTES

FIELD_BYTES, FIELDS = 1 << 16, 8 + MOST_CHOICES
MAX_BODY_BYTES = MAX_FILE_BYTES + 8 * FIELD_BYTES
TOO_LARGE = f"The picture is larger than the limit of {MAX_FILE_BYTES:,} bytes."
STOPPING = "The server is stopping. Send the request again when it is back."
OTHER_SITE = "Pages of other sites may not use this server."
OWN = ("same-origin", "none")  # what a browser says of our own page, and of a typed address
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Address(NamedTuple):
    name: str = ""
    port: int | None = None

    @classmethod
    def of(cls, text: str) -> Address:
        """From NAME[:PORT], with or without http:// or https://. Blank for anything else."""
        scheme, _, rest = text.lower().rpartition("://")
        with suppress(ValueError):
            if scheme in ("", "http", "https") and not set(rest) & set("@/\\?#* ,"):
                parts = urlsplit(f"//{rest}")
                return cls((parts.hostname or "").removesuffix("."), parts.port)
        return cls()


class Hosts(NamedTuple):
    """Another site can point its own name at this machine, so only known names are answered."""

    names: frozenset[str]
    allowed: frozenset[Address]  # those of --allow-host
    is_open: bool  # whether it listens beyond loopback

    @classmethod
    def of(cls, address: str, allowed: Iterable[str], own_name: str = "") -> Hosts:
        given = {text: Address.of(text.removesuffix("/")) for text in allowed}
        if bad := [text for text, found in given.items() if not found.name]:
            raise PipelineError(
                f"--allow-host takes one name, such as vqa.example.org, and got '{bad[0]}'."
            )
        is_open = not ip_address(address).is_loopback
        own = map(Address.of, ["localhost", own_name, socket.gethostname() if is_open else ""])
        names = frozenset(found.name for found in (*own, *given.values()) if found.name)
        return cls(names, frozenset(given.values()), is_open)

    def admit(self, host: str) -> bool:
        name = Address.of(host).name
        with suppress(ValueError):
            if ip_address(name).is_loopback or self.is_open:  # no site can rebind a number
                return True
        return name in self.names

    def is_own_page(self, origin: str, host: str, fetch_site: str | None) -> bool:
        """A proxy changes `host`: nginx puts our own address there, or drops the port."""
        page, server = Address.of(origin), Address.of(host)
        # A rebound name is the same origin to a browser, and a proxy may have hidden it from Host.
        if not self.admit(origin):
            return False
        if page == server or fetch_site == "same-origin":
            return True
        # Over plain HTTP browsers do not say that. The names that the user vouched for then count.
        if Address.of(_with_port(origin)) in self.allowed:
            return True
        is_other_port = page.name == server.name and server.port is not None
        return Address(page.name) in self.allowed and not is_other_port


class Guard:
    def __init__(self, app: ASGIApp, hosts: Hosts) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, has_replied = 0, False

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        async def marked(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        try:
            if not (refusal := self._refusal(scope)):
                await self._app(scope, counted, marked)
        except asyncio.CancelledError:  # as uvicorn ends what outlasts its wait when it stops
            refusal = None if has_replied else (503, STOPPING)
        if refusal:
            await JSONResponse({"error": refusal[1]}, refusal[0])(scope, receive, marked)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        site, wanted = headers.get("sec-fetch-site"), (scope["method"], scope["path"])
        if not self._hosts.admit(host):
            return 403, f"This server does not go by that name.{_advice(Address.of(host).name)}"
        if site not in (None, *OWN) and wanted != ("GET", "/"):  # another site may link to it
            return 403, OTHER_SITE
        # The script holds no secret, and without it the page could not show why it is refused.
        is_script = wanted == ("GET", "/page.js")
        if origin is not None and not (is_script or self._hosts.is_own_page(origin, host, site)):
            return 403, OTHER_SITE + _advice(_with_port(origin))
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, TOO_LARGE
        return None


def _advice(name: str) -> str:
    return f" If {name} is its own address, start it with --allow-host {name}." if name else ""


def _with_port(origin: str) -> str:
    """NAME:PORT of a page; blank for one that has none, such as a local file."""
    name, port = Address.of(origin)
    if not name or "://" not in origin:
        return ""
    usual_port = 443 if origin.lower().startswith("https:") else 80
    return f"{f'[{name}]' if ':' in name else name}:{port or usual_port}"
