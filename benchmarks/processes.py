"""Timing a command as a user meets it: in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Timed(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str

    @property
    def result(self) -> Any:
        return json.loads(self.output)


def apart(make: Callable[..., Path], *arguments: object) -> Path:
    """Make a job in another process: a command's peak memory is never below its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(make, *arguments).result()


def peak_bytes(usage: Any) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def python(*arguments: object, until: str | None = None, checkout: Path | None = None) -> Timed:
    """With `until`, stop the process at its first message that starts so.

    The modules of the `checkout` come first.
    """
    began, messages = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        env = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.PIPE, text=True, cwd=checkout, env=env
        )
        assert process.stderr is not None
        stopped = None
        for line in process.stderr:
            messages.append(line)
            if until and line.startswith(until):
                stopped = time.perf_counter()
                process.kill()
                break
        _, status, usage = os.wait4(process.pid, 0)
        if status and not stopped:
            raise SystemExit(f"{' '.join(command)} failed:\n{''.join(messages)}")
        if until and not stopped:
            raise SystemExit(f"{' '.join(command)} never said '{until}'.")
        output.seek(0)
        return Timed((stopped or time.perf_counter()) - began, peak_bytes(usage), output.read())


def pipeline(*arguments: object, until: str | None = None, checkout: Path | None = None) -> Timed:
    return python("-m", "pipeline", *arguments, "--json", until=until, checkout=checkout)
