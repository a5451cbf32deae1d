"""`pack`, in either format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.data.options import DataOptions
from pipeline.errors import PipelineError, unknown
from pipeline.export import check
from pipeline.export.folder import files_in, write_folder, writing_folder
from pipeline.export.graphs import check_exportable, in_float32
from pipeline.inference.api import PathLike, addresses
from pipeline.inference.packing import make_pack
from pipeline.inference.predictor import TrainedRun
from pipeline.questions.formats.memory import saved_rows
from pipeline.runs.folder import Run, SavedModel, is_finished, open_run
from pipeline.system.console import doing, say
from pipeline.system.devices import borrowed, claim_device
from pipeline.system.places import DEFAULT_RUN

FORMATS = ("vqa", "onnx")


@doing("Packing")
def pack(
    run: PathLike = DEFAULT_RUN,
    *,
    output: PathLike,
    format: str = "vqa",
    new_choices: bool = False,
    split: str | None = None,
    data: Any = None,
    columns: str | Mapping[str, str] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    trust_code: bool = False,
    device: str = "cpu",
) -> dict[str, Any]:
    """Write a run as one file, or as a folder for ONNX Runtime. Return what `--json` prints."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    opened, path = open_run(Path(run)), Path(output)
    with saved_rows(data, columns, pictures=not images) as rows, borrowed():
        folders, where = addresses(images or rows.pictures), claim_device(device)
        if format == "onnx":
            if new_choices:
                raise PipelineError("ONNX scores no new choices. Leave out one of the two options.")
            model = TrainedRun(opened, where, trust_code)
            return _as_onnx(opened, model, path, folders, split, DataOptions(rows.data, columns))
        if split or rows.data or columns or folders:
            raise PipelineError("Only --format onnx takes --split, --data, --columns or --images.")
        make_pack(opened, path, where, trust_code, new_choices)
    if not is_finished(opened):
        say(f"WARNING: {run} is unfinished: the pack has its best weights so far.")
    return {"output": str(path), "bytes": path.stat().st_size}


def _as_onnx(
    run: SavedModel[Run], model: TrainedRun, path: Path, *questions: Any
) -> dict[str, Any]:
    check_exportable(model)
    with writing_folder(path) as scratch:
        held = check.held_out(run, model, *questions)
        exact = TrainedRun(in_float32(run), torch.device("cpu"), trust_code=True)
        say("Writing the graphs.")
        write_folder(exact, scratch)
        check.write_samples(scratch, exact)
        scores = check.score(scratch, model, exact, held)
    size = sum(file.stat().st_size for file in files_in(path).values())
    return {"output": str(path), "bytes": size, **scores}
