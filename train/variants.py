"""The tables that `ablate` runs: the relation paper's, or a user's own."""

from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import PipelineError, unknown
from pipeline.presets import PRESETS
from pipeline.settings import parse, read_toml


class Variant(NamedTuple):
    name: str
    changes: dict[str, Any]
    published: float | None


# The first row of a table is what the others are compared with.
TABLES = {
    "table1": "baseline scale-3 scale-7 scale-13 scale-all scale-7-13",
    "table2": "no-position no-masked-attention no-fusion-gate no-attentive-pooling "
    "no-visual-relations",
    "figure4": "k-20 k-60 k-140 k-196",
}


def load_table(table: str) -> tuple[dict[str, Any], list[Variant]]:
    """Return the settings that all variants share, and the variants."""
    if table.lower().endswith(".toml") or Path(table).is_file():
        return _from_file(Path(table))
    if table not in TABLES:
        raise unknown("table", table, [*TABLES, "FILE.toml"])
    full = PRESETS["relation"]
    variants = [Variant("full", {}, full.published)]
    for name in TABLES[table].split():
        row = PRESETS[f"relation-{name}"]
        changes = {k: v for k, v in row.settings.items() if full.settings.get(k) != v}
        variants.append(Variant(name, changes, row.published))
    return {}, variants


def _from_file(path: Path) -> tuple[dict[str, Any], list[Variant]]:
    content = read_toml(path)
    sections = {name: value for name, value in content.items() if isinstance(value, dict)}
    shared = dict(parse(key, value) for key, value in content.items() if key not in sections)
    if not sections:
        raise PipelineError(f"{path} has no variants. Give each a [name] and its settings below.")
    variants = []
    for name, section in sections.items():
        published = section.pop("published", None)
        if not isinstance(published, int | float | None):
            raise PipelineError(f"{path}, [{name}]: `published` must be a number.")
        changes = dict(parse(key, value) for key, value in section.items())
        variants.append(Variant(name, changes, published))
    return shared, variants
