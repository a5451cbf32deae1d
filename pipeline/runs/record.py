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
    words, usual = ["pipeline", name], {"device": "auto", "run": name != "finetune" and DEFAULT_RUN}
    for key, value in keywords.items():
        option = "--set" if key == "settings" else f"--{key.replace('_', '-')}"
        if value is True:
            words.append(option)
        elif value is not None and value is not False:
            words += [
                w for one in _values(key, value) if one != usual.get(key) for w in (option, one)
            ]
    return quoted(*words)


def _values(key: str, value: Any) -> list[str]:
    if isinstance(value, Mapping) and key in PAIRS:
        joint = "," if key == "settings" else "+"
        pairs = [f"{name}={joint.join(_values('', each))}" for name, each in value.items()]
        return pairs if key == "settings" else [",".join(pairs)]
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(one, str | int | float | os.PathLike) for one in listed):
        return ["<given in Python>"]
    each = [str(one).lower() if isinstance(one, bool) else printable(str(one)) for one in listed]
    return [",".join(each)] if key == "range" else each
