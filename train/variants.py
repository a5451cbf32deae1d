"""The tables that `ablate` runs: the papers', or a user's own."""

from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import PipelineError, unknown
from pipeline.presets import PRESETS
from pipeline.settings import Asked, AttentionSettings, gather, read_toml

ENCODER = ("backbone", "weights", "stage", "size", "decode", "storage", "range")
ATTENTION = AttentionSettings.__struct_fields__
# The first row of a table is what the others are compared with.
TABLES = {
    "table1": "baseline scale-3 scale-7 scale-13 scale-all scale-7-13",
    "table2": "no-position no-masked-attention no-fusion-gate no-attentive-pooling "
    "no-visual-relations",
    "figure4": "k-20 k-60 k-140 k-196",
    "attention1": "updown-34 attention-34-s123-b1 attention-34-s123-b2 attention-34-s123-b3 "
    "attention-34-b1 attention-34-b3 attention-34-b4 attention-34-b6 attention-34-b135 "
    "attention-34-b246",
    "attention2": "updown-34 attention-34-b135 attention-34-gamma attention-34-beta updown-152 "
    "attention-152 attention-152-beta",
}
Section = dict[str, Any]


class Variant(NamedTuple):
    name: str
    asked: Asked
    shared: frozenset[str]  # the settings that the user gave to every variant
    features: str | None
    encoder: dict[str, Any]  # `extract`'s options, where the variant has its own
    published: float | None

    @property
    def tunes(self) -> bool:
        return any(key in self.asked.given for key in ATTENTION)


def load_table(table: str, preset: str | None, given: Asked, features: str | None) -> list[Variant]:
    """Later settings win: the preset's, the table's, those `given`, and a variant's own."""
    if table.lower().endswith(".toml") or Path(table).is_file():
        top, sections = _from_file(Path(table))
    elif table in TABLES:
        top, sections = _built_in(table)
    else:
        raise unknown("table", table, [*TABLES, "FILE.toml"])
    variants = []
    for name, section in sections.items():
        shared, own = (Asked.of(_settings(part)) for part in (top, section))
        shared, section = shared | given, top | section
        if not isinstance(published := section.get("published"), int | float | None):
            raise PipelineError(f"{table}, [{name}]: `published` must be a number.")
        # A setting that all share may mean nothing to this one, but a rule holds for all.
        loose = Asked(shared.values, frozenset(shared.values) - {"rule"})
        asked = gather(section.get("preset", preset)) | loose | own
        paper = PRESETS[section["preset"]].features if "preset" in section else {}
        encoder = paper | {key: section[key] for key in ENCODER if key in section}
        store = section.get("features", None if encoder else features)
        variants.append(Variant(name, asked, frozenset(shared.given), store, encoder, published))
    return variants


def _settings(section: Section) -> Section:
    return {
        k: v for k, v in section.items() if k not in (*ENCODER, "published", "preset", "features")
    }


def _built_in(table: str) -> tuple[Section, dict[str, Section]]:
    """A row has what its preset changes. The rest of the paper's recipe takes --preset."""
    relation = not table.startswith("attention")
    names = [f"relation-{name}" if relation else name for name in TABLES[table].split()]
    first = PRESETS["relation" if relation else names[0]]
    sections: dict[str, Section] = {"full": {"published": first.published}} if relation else {}
    for name in names:
        row = PRESETS[name]
        changes = {k: v for k, v in row.settings.items() if first.settings.get(k) != v}
        changes |= {"published": row.published} | ({} if relation else row.features)
        sections[name.removeprefix("relation-")] = changes
    return {"model": first.settings["model"]}, sections


def _from_file(path: Path) -> tuple[Section, dict[str, Section]]:
    content = _lowered(read_toml(path), top=True)
    sections = {name: _lowered(value) for name, value in content.items() if isinstance(value, dict)}
    if not sections:
        raise PipelineError(f"{path} has no variants. Give each a [name] and its settings below.")
    return {key: value for key, value in content.items() if key not in sections}, sections


def _lowered(section: Section, top: bool = False) -> Section:
    """Keys in lower case, as settings are; a variant's name and a model's arguments as they are."""
    keep = [key.startswith("model.") or (top and isinstance(v, dict)) for key, v in section.items()]
    return {k if kept else k.lower(): v for kept, (k, v) in zip(keep, section.items(), strict=True)}
