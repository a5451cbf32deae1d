"""The folder that answers with ONNX Runtime: its graphs, its tables, and a copy of our code."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

import pipeline
from pipeline.encoders.tokens import TOKENIZER
from pipeline.errors import PipelineError
from pipeline.export.graphs import write_graphs
from pipeline.inference.info import public_card
from pipeline.inference.predictor import TrainedRun
from pipeline.pictures.spec import PixelSpec
from pipeline.system.files import LOCK, file_hash, locked, write_json

CHECKSUMS, SCRATCH = "checksums.json", ".unfinished"
PACKAGE = "vqa_runtime"  # the copy's name, so that it can stand beside the real package
IMPORT = re.compile(r"^ *from (pipeline[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
REQUIREMENTS = """\
# For Python 3.14 or later. These three decide the answers, and were checked at the lower bounds.
onnxruntime{onnxruntime}
pillow{pillow}
tokenizers{tokenizers}
numpy>=2
regex
tqdm
# Only for TIFF, DICOM and 16-bit colour. Without them, such pictures are refused.
imagecodecs
pydicom>=3
tifffile
"""


def write_folder(model: TrainedRun, folder: Path) -> None:
    write_graphs(model, folder)
    (spec,), frozen = model.specs, model.frozen[0]
    fields = [name for name, member in vars(PixelSpec).items() if isinstance(member, property)]
    about = {
        "info": public_card(model.saved),
        "members": len(model.members),
        "calibrated": model.calibrated,
        "pixels": {name: getattr(spec, name) for name in fields},
        "answers": model.vocabulary.answers,
        "words": model.vocabulary.words,
    }
    (tokenizers := folder / "tokenizers").mkdir()
    if frozen.sentences:
        config, tensors = frozen.sentences.parts()
        about["prompt"] = config["prompt"]
        (tokenizers / "sentences.json").write_bytes(tensors[TOKENIZER].numpy().tobytes())
    if frozen.pieces:
        (tokenizers / "pieces.json").write_text(frozen.pieces.tokenizer.to_str(), "utf-8")
        np.save(folder / "pieces.npy", frozen.pieces.tensors["table"].numpy())
    write_json(folder / "model.json", about)
    versions = {name: _bounds(name) for name in re.findall(r"{(\w+)}", REQUIREMENTS)}
    (folder / "requirements.txt").write_text(REQUIREMENTS.format(**versions))
    _copy_code(Path(__file__).with_name("answer.py"), folder / "answer.py", folder / PACKAGE)


def _bounds(name: str) -> str:
    """The folder's code is never updated, so it takes no later major release than it knows."""
    major = max(1, int((checked := version(name)).partition(".")[0]))
    return f">={checked},<{major + 1}"


def _copy_code(source: Path, target: Path, package: Path) -> None:
    """With every module of ours that it imports."""
    text, root = source.read_text("utf-8"), Path(pipeline.__file__).parent
    target.write_text(IMPORT.sub(lambda m: m[0].replace("pipeline", PACKAGE, 1), text), "utf-8")
    for module, names in IMPORT.findall(text):
        inside = Path(*module.split(".")[1:])
        for name in (f"{inside}.py", *(f"{inside}/{n}.py" for n in re.findall(r"\w+", names))):
            if (root / name).is_file() and not (package / name).exists():
                (package / name).parent.mkdir(parents=True, exist_ok=True)
                _copy_code(root / name, package / name, package)


def files_in(folder: Path) -> dict[str, Path]:
    """But for those that Python leaves when it runs the code, and those of work in hand."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    paths = (path.relative_to(folder) for path in found)
    passed = {"__pycache__", LOCK, SCRATCH}
    return {path.as_posix(): folder / path for path in paths if passed.isdisjoint(path.parts)}


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files then replace those of an earlier, unchanged export."""
    _check_ours(path)
    is_new = not path.exists()
    with locked(path):
        shutil.rmtree(scratch := path / SCRATCH, ignore_errors=True)  # as a kill leaves it
        scratch.mkdir()
        try:
            yield scratch
            write_json(scratch / CHECKSUMS, {n: file_hash(p) for n, p in files_in(scratch).items()})
            _check_ours(path)
            # The list goes last and comes first, so a kill leaves only files that it names.
            for old in sorted({*path.iterdir()} - {scratch, path / LOCK}, key=_is_list):
                (shutil.rmtree if old.is_dir() else Path.unlink)(old)
            for new in sorted(scratch.iterdir(), key=_is_list, reverse=True):
                new.rename(path / new.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):  # on Windows, releasing the lock removes it
                (path / LOCK).unlink()
                if is_new:
                    path.rmdir()  # if nothing was written


def _is_list(file: Path) -> bool:
    return file.name == CHECKSUMS


def _check_ours(path: Path) -> None:
    files, listed = files_in(path), {}
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if "answer.py" in (listed := dict(json.loads((path / CHECKSUMS).read_bytes()))):
            del files[CHECKSUMS]
    for name, file in files.items():
        if not (name in listed and file.is_file() and file_hash(file) == listed[name]):
            raise PipelineError(
                f"That would replace {file}, which this command did not write, or which has been "
                "changed since. Choose a new or empty folder for --output."
            )
