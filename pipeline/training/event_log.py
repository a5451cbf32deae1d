"""TensorBoard logs, when that extra is installed."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def log_epochs(run: Path, records: Sequence[dict[str, Any]]) -> None:
    """`purge_step` hides what a killed command had logged of these epochs."""
    if find_spec("tensorboard") is None:
        return
    from torch.utils.tensorboard import SummaryWriter

    first = records[0]["epoch"]
    with SummaryWriter(run / "tensorboard", purge_step=first, filename_suffix=f".{first}") as log:
        for record in records:
            for name, value in record.items():
                if name != "epoch" and value is not None:
                    log.add_scalar(name, value, record["epoch"])
