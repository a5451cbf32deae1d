import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

from pipeline.cli.group import main


def run() -> None:
    """The command, without Python's last step of freeing torch and transformers: over a second."""
    status: list[int] = []

    @atexit.register  # first, so that it runs after the threads have ended and all other handlers
    def leave() -> None:
        with suppress(OSError):  # Python then reports it in its own way
            for code in status:
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(code)

    try:
        main(prog_name="pipeline")
    except SystemExit as ending:
        status += [ending.code] if isinstance(ending.code, int) else []
        raise


if __name__ == "__main__":
    # `python -m` puts the current folder first, where a user's train.py would shadow our stage.
    if sys.path and Path(sys.path[0]) == Path.cwd():
        sys.path.append(sys.path.pop(0))
    run()
