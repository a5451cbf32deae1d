"""serve."""

import socket
import sys
from pathlib import Path

import click

from eval import asking
from pipeline.cli import options
from pipeline.cli.options import show
from pipeline.errors import PipelineError


@click.command()
@click.option("--host", default="127.0.0.1", help="The address to listen on.  [default: 127.0.0.1]")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    help="0 takes a free one.  [default: 8000]",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME[:PORT]",
    help="A further name that it is reached by, such as a proxy's. Repeatable.",
)
@asking.model
@options.as_json
def serve(
    host: str,
    port: int,
    allow_host: tuple[str, ...],
    run: Path,
    min_confidence: float,
    trust_code: bool,
    device: str,
    as_json: bool,
) -> None:
    """Answer questions from a page, and from a JSON API.

    \b
    Example:
      pipeline serve --run model.vqa
      curl -F image=@photo.jpg -F question="What color is the bus?" localhost:8000/api/ask
    """
    with _bound(host, port) as listener:  # first, so that a port in use is refused at once
        from eval.serve.guard import Hosts
        from eval.serve.model_worker import ModelWorker
        from eval.serve.server import CONNECTIONS, Server
        from pipeline.system.console import say
        from pipeline.system.files import printable

        address, port = listener.getsockname()[:2]
        hosts = Hosts.of(address, allow_host, host)
        model = asking.loaded(run, min_confidence, trust_code, device)
        server = Server(ModelWorker(model, printable(run.absolute().name), min_confidence), hosts)
        listener.listen(CONNECTIONS)
        if hosts.is_open:
            say(f"WARNING: whoever can reach {address}:{port} can ask. There is no password.")
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/"
        show({"url": url}, as_json, f"Open {url} (Ctrl-C stops it)")
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = min(found)  # IPv4, where the name has both
        # Unless the protocol is named, asyncio leaves Nagle's delay of 40 ms on every reply.
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        if sys.platform != "win32":  # where it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise PipelineError(
            f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. Choose another "
            "--port or --host."
        ) from None
    return listener
