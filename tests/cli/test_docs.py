import re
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
    text = (DOCS / "training.md").read_text()
    assert [key for key in FIELDS if f"`{key}`" not in text] == []


def test_every_commands_help_has_an_example():
    for name in COMMANDS:
        assert f"pipeline {name}" in invoke(name, "--help").stdout.partition("Example:")[2]


def test_every_link_leads_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, file, anchor)
