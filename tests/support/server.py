"""`serve` on a thread of the test's own process, and requests to it."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pipeline
from eval.serve.command import _bound
from eval.serve.guard import Hosts
from eval.serve.model_worker import ModelWorker
from eval.serve.server import Server

FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


@contextmanager
def serving(run, least=0.0, device="auto", allowed=()):
    """Yield its port."""
    worker = ModelWorker(pipeline.load_run(run, device, trust_code=True), "default", least)
    server = Server(worker, Hosts.of("127.0.0.1", allowed))
    with _bound("127.0.0.1", 0) as listener:
        listener.listen(64)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def form(**fields):
    """A field that is a Path is uploaded, and a list is sent as one field for each item."""
    parts = [
        f'--cut\r\nContent-Disposition: form-data; name="{name}"'.encode()
        + (b'; filename="../a"' if isinstance(value, Path) else b"")
        + b"\r\n\r\n"
        + (value.read_bytes() if isinstance(value, Path) else str(value).encode())
        + b"\r\n"
        for name, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return b"".join([*parts, b"--cut--\r\n"])


def request(port, path="/api/ask", headers=(), body=None, **fields):
    """The open connection, whose reply has not been read."""
    body = form(**fields) if fields else body
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, FORM | dict(headers))
    return connection


def reply_to(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def send(*arguments, **fields):
    """The status and the reply."""
    return reply_to(request(*arguments, **fields))
