"""How a run was made, for its report: the commands, the versions, and `fit`'s further scores."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from pipeline.system.files import printable, write_json
from pipeline.system.places import DEFAULT_RUN
from pipeline.system.shell import quoted

RECORD = "record.json"
LIBRARIES = ("vqa-pipeline", "torch", "transformers")
PAIRS = ("columns", "splits", "settings")  # a dict of these is written KEY=VALUE


class Record(msgspec.Struct):
    commands: list[str] = []  # a later one may leave out what the run remembers
    versions: dict[str, str] = {}
    seeds: list[str] = []  # the folders in the run that hold the other seeds' runs
    folds: dict[str, Any] | None = None  # the cross-validated score


def read_record(run: Path) -> Record:
    """Empty for a run of an earlier release."""
    with suppress(OSError, ValueError):
        return msgspec.json.decode((run / RECORD).read_bytes(), type=Record)
    return Record()


def other_seeds(run: Path) -> list[Path]:
    return [path for name in read_record(run).seeds if (path := run / Path(name).name).is_dir()]


def keep_record(run: Path, command: str, **scores: Any) -> None:
    earlier = read_record(run)
    commands = list(dict.fromkeys([*earlier.commands, command]))
    record = Record(commands, earlier.versions or versions(), **scores)
    if record != earlier:
        write_json(run / RECORD, msgspec.to_builtins(record))


def versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"Python": platform.python_version()}


def command_line(name: str, keywords: Mapping[str, Any]) -> str:
    """The command that a function's keywords stand for."""
    words = ["pipeline", name]
    for key, value in keywords.items():
        option = "--set" if key == "settings" else f"--{key.replace('_', '-')}"
        for one in _values(key, value):
            if (key, one) not in (("device", "auto"), ("run", DEFAULT_RUN)):
                words += [option, one] if one else [option]
    return quoted(*words)


def _values(key: str, value: Any) -> list[str]:
    if value is None or isinstance(value, bool):
        return [""] * bool(value)
    if isinstance(value, str | int | float | os.PathLike):
        return [printable(str(value))]
    if isinstance(value, Mapping) and key in PAIRS:
        joint = "," if key == "settings" else "+"
        pairs = [
            f"{k}={joint.join(_values('', v)) if v and v is not True else v}"
            for k, v in value.items()
        ]
        return pairs if key == "settings" else [",".join(pairs)]
    if isinstance(value, list | tuple) and all(
        isinstance(v, str | int | float | os.PathLike) for v in value
    ):
        each = [printable(str(one)) for one in value]
        return [",".join(each)] if key == "range" else each
    return ["<given in Python>"]
