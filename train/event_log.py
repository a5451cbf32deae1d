"""TensorBoard logs, when that extra is installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any


def log_epoch(run: Path, record: dict[str, Any]) -> None:
    if find_spec("tensorboard") is None:
        return
    from torch.utils.tensorboard import SummaryWriter

    epoch = record["epoch"]
    # purge_step hides what an earlier attempt at this epoch logged before it crashed.
    with SummaryWriter(str(run / "tensorboard"), purge_step=epoch) as writer:
        for name, value in record.items():
            if name != "epoch" and value is not None:
                writer.add_scalar(name, value, epoch)
