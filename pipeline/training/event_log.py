"""TensorBoard logs, when that extra is installed."""

import io
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.system.files import locked, write_bytes


def log_epoch(run: Path, record: dict[str, Any]) -> None:
    """One whole file for each epoch, so an epoch repeated after a crash is not logged twice."""
    if find_spec("tensorboard") is None:
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event, content = Event(wall_time=time.time(), step=record["epoch"]), io.BytesIO()
    for name, value in record.items():
        if name != "epoch" and value is not None:
            event.summary.value.add(tag=name, simple_value=value)
    RecordWriter(content).write(event.SerializeToString())
    name = f"events.out.tfevents.{record['epoch']:08d}"
    with locked(run / "tensorboard"):  # which clears what a killed writer left
        write_bytes(run / "tensorboard" / name, content.getvalue())
