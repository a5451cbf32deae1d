import sys
from pathlib import Path

from pipeline.cli.group import main

if __name__ == "__main__":
    # `python -m` puts the current folder first, where a user's train.py would shadow our stage.
    if sys.path and Path(sys.path[0]) == Path.cwd():
        sys.path.append(sys.path.pop(0))
    main(prog_name="pipeline")
