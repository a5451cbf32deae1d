import re
import tomllib
from pathlib import Path

from pipeline.cli.group import COMMANDS
from pipeline.presets import PRESETS
from pipeline.settings import FIELDS
from tests.support.project import invoke

DOCS = Path(__file__).parents[2] / "docs"


def test_every_preset_is_listed_with_its_published_figure():
    rows = re.findall(
        r"^\| `([a-z0-9-]+)` \|.*\| ([0-9.]*) \|$", (DOCS / "papers.md").read_text(), re.M
    )
    listed = {name: float(figure) if figure else None for name, figure in rows}
    assert listed == {name: preset.published for name, preset in PRESETS.items()}


def test_every_setting_is_documented():
    text = (DOCS / "settings.md").read_text()
    assert [key for key in FIELDS if f"`{key}`" not in text] == []


def test_the_map_of_the_code_has_every_package_in_the_order_of_its_layers():
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())
    (layers,) = [
        c["layers"] for c in project["tool"]["importlinter"]["contracts"] if "containers" in c
    ]
    expected = [name for layer in layers[::-1] for name in layer.split(" | ")]
    table = (DOCS / "code.md").read_text().partition("| in `pipeline/`")[2].partition("\n\n")[0]
    names = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert names == [name for name in expected if name not in ("errors", "__main__")]


def test_every_commands_help_has_an_example():
    for name in COMMANDS:
        assert f"pipeline {name}" in invoke(name, "--help").stdout.partition("Example:")[2]


def test_every_link_leads_somewhere():
    for page in [*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, file, anchor)
