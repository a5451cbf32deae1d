"""`pack`, in either format."""

import os
from pathlib import Path
from typing import Any

from pipeline.inference.packing import make_pack
from pipeline.runs.folder import is_finished, open_run
from pipeline.system.console import say
from pipeline.system.devices import borrowed, claim_device
from pipeline.system.places import DEFAULT_RUN

PathLike = str | os.PathLike[str]


def pack(
    run: PathLike = DEFAULT_RUN,
    *,
    output: PathLike,
    new_choices: bool = False,
    trust_code: bool = False,
    device: str = "cpu",
) -> dict[str, Any]:
    """Write a run as one file, and return what `--json` prints."""
    opened, path = open_run(Path(run)), Path(output)
    with borrowed():
        make_pack(opened, path, claim_device(device), trust_code, new_choices)
    if not is_finished(opened):
        say(f"WARNING: {run} is unfinished: {output} has its best weights so far.")
    return {"output": str(path), "bytes": path.stat().st_size}
