"""Timing `serve`, which runs on loopback for as long as it is asked."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from urllib3 import encode_multipart_formdata

from benchmarks.processes import peak_bytes

HOST, PATIENCE = "127.0.0.1", 120
QUESTIONS = ("What is on the table?", "How many chairs are there?", "Is the door open?")


def serve(run: Path, pictures: list[Path]) -> str:
    with socket.socket() as free:
        free.bind((HOST, 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "pipeline", "serve", "--run", str(run), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        began, server = time.perf_counter(), subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not _is_up(port):
                if server.poll() is not None or time.perf_counter() - began > PATIENCE:
                    log.seek(0)
                    raise SystemExit(f"serve did not start:\n{log.read()}")
                time.sleep(0.05)
            ready = time.perf_counter() - began
            times = [[_ask(port, path, text) for text in QUESTIONS] for path in pictures]
        except BaseException:
            server.kill()
            raise
        server.terminate()
        peak = peak_bytes(os.wait4(server.pid, 0)[2])
    first, further = median(row[0] for row in times), median(t for row in times for t in row[1:])
    return (
        f"ready in {ready:.1f} s; a new picture {1000 * first:.0f} ms, a further question "
        f"{1000 * further:.0f} ms (medians over {len(pictures)} pictures); {peak / 1e9:.2f} GB"
    )


def _is_up(port: int) -> bool:
    try:
        _request(port, "GET", "/api/health")
    except ConnectionError:
        return False
    return True


def _ask(port: int, picture: Path, question: str) -> float:
    form = {"image": (picture.name, picture.read_bytes()), "question": question}
    body, kind = encode_multipart_formdata(form)
    began = time.perf_counter()
    _request(port, "POST", "/api/ask", body, {"Content-Type": kind})
    return time.perf_counter() - began


def _request(
    port: int, method: str, path: str, body: bytes | None = None, headers: dict | None = None
) -> None:
    connection = HTTPConnection(HOST, port, timeout=PATIENCE)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        if (content := response.read()) and response.status != 200:
            raise SystemExit(f"serve answered {path} with {response.status}: {content!r}")
    finally:
        connection.close()
