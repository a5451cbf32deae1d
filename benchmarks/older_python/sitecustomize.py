"""Lets the Python 3.12 of PyTorch's images import this checkout, for `benchmarks/gpu.sh`."""

import __future__

import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

ROOT = Path(__file__).parents[2]
OURS = tuple(str(ROOT / name) for name in ("pipeline", "extract", "train", "eval", "benchmarks"))
USUAL = SourceFileLoader.source_to_code


def source_to_code(self, data, path, **options):
    """Annotations are not evaluated, and `except A, B` gets its brackets."""
    if not str(path).startswith(OURS):
        return USUAL(self, data, path, **options)
    data = re.sub(rb"(?m)^( +except) ([\w.]+(?:, [\w.]+)+):", rb"\1 (\2):", data)
    return compile(data, path, "exec", __future__.annotations.compiler_flag, dont_inherit=True)


if sys.version_info < (3, 14):  # noqa: UP036
    SourceFileLoader.source_to_code = source_to_code
