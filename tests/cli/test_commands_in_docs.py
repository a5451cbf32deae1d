"""The docs' commands, block by block, on tiny data and tiny networks."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import click
import pytest

from extract import downloads
from pipeline.cli.demo.data import write_data
from pipeline.cli.group import main
from pipeline.encoders.defaults import BLIP, DEFAULT_SOURCES, SIGLIP
from tests.support.project import TINY, invoke, ok, settings
from tests.support.tables import read_rows

pytestmark = pytest.mark.usefixtures("two_members")
ROOT = Path(__file__).parents[2]
# These never end, or need a server or others' features. Other tests run their like.
ONLY_PARSED = re.compile(r"pipeline serve|s3://|tcp://|--workers|obj36|\.h5|--split submission")
RESNET = (*TINY, "--stage", 3)
QUICK = settings(epochs=1)
WALKTHROUGH, RESEARCH = ROOT / "docs/walkthrough.md", ROOT / "docs/research.md"


def commands_on(page):
    """A list of lines for each block."""
    text = page.read_text().replace("\\\n", " ")
    # What follows a download needs it, so the papers' headlines are one block.
    text = re.sub(r"```\n\n```sh\n(?=#.*\npipeline download)", "", text)
    found = re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)
    return [re.findall(r"^pipeline .*", block, re.M) for block in found]


def blocks():
    for page in [
        ROOT / "README.md",
        *sorted(set(ROOT.glob("docs/*.md")) - {WALKTHROUGH, RESEARCH}),
    ]:
        for number, lines in enumerate(commands_on(page)):
            if lines:
                yield pytest.param(page, lines, id=f"{page.stem}-{number + 1}")


def save_files_shown(page):
    shown = r"Save this as `(\S+)`:\n\n```\w+\n(.*?)^```"
    for name, content in re.findall(shown, page.read_text(), re.M | re.S):
        Path(name).write_text(content)


def drawn(folder, version, into):
    write_data(scenes := folder / f".{version}", {"train": 6, "val": 3})
    shutil.copytree(scenes / "coco", folder / "coco", dirs_exist_ok=True)
    (folder / into).mkdir(exist_ok=True)
    for file in scenes.glob("vqa/*"):
        shutil.copy(file, folder / into / file.name[0 if version == "vqa2" else 3 :])


def fetch(archives, folder):
    drawn(folder, "vqa2" if archives[0].name.startswith("v2_") else "vqa1", archives[0].into)
    return []


def supply_placeholders():
    for name in ("photo.jpg", "scan.png"):
        shutil.copy("images/0.png", name)
    for name in ("new", "scans"):
        shutil.copytree("images", name)
    copies = {"a": "train", "b": "test", "c": "val", "new": "test", "questions": "test"}
    for name, split in copies.items():
        shutil.copy(f"{split}.csv", f"{name}.csv")
    Path("questions").mkdir()
    for split in ("train", "val"):
        shutil.copy(f"{split}.csv", "questions")
    answers = [{"question_id": number, "answer": "red"} for number in range(1, 19)]
    Path("theirs.json").write_text(json.dumps(answers))


def shrunk(words, tiny, pretrained):
    """What is added to a command. The later of two options wins."""
    light = (*QUICK, *settings(sentence_encoder=tiny["sentence_encoder"]))
    plain = (*QUICK, *settings(word_vectors="none"))
    if "--epochs" in words:
        light, plain = (*light, "--epochs", 1), (*plain, "--epochs", 1)
    own_encoder = re.search("siglip|blip|--attention|--like", " ".join(words))
    return {
        "fit": light,
        "extract": () if own_encoder else RESNET,
        "train": light if pretrained else plain,
        "finetune": (*RESNET, "--blocks", "3:2", *plain),
        "ablate": ("--seeds", 1, *(light if pretrained else plain)),
    }.get(words[0], ())


@pytest.fixture(autouse=True)
def offline(tiny, monkeypatch):
    monkeypatch.setattr(downloads, "download_all", fetch)
    monkeypatch.setitem(DEFAULT_SOURCES, SIGLIP, str(tiny["siglip"]))
    monkeypatch.setitem(DEFAULT_SOURCES, BLIP, str(tiny["blip"]))
    monkeypatch.syspath_prepend(Path.cwd())


def test_the_walkthrough_runs_from_top_to_bottom(tiny, monkeypatch):
    script = runpy.run_path(str(ROOT / "examples/draw_scenes.py"))
    script["write"](Path("scenes"), {name: min(n, 4) for name, n in script["SCENES"].items()})
    monkeypatch.chdir("scenes")
    shown = re.search(r"^```csv\n(.*?)^```", WALKTHROUGH.read_text(), re.M | re.S)[1]
    assert Path("train.csv").read_text().startswith(shown)
    run([line for lines in commands_on(WALKTHROUGH) for line in lines], tiny)
    assert len(Path("answers.csv").read_text().splitlines()) == 4
    assert Path("model.vqa").exists()


def test_the_study_runs_from_top_to_bottom(project, tiny):
    """On tinted pictures in SLAKE's layout."""
    for part, split in (("train", "train"), ("validate", "val"), ("test", "test")):
        rows = [
            row
            | {"img_name": row["image"], "q_lang": "en", "location": "", "modality": "CT"}
            | {"answer_type": "CLOSED" if row["answer"] in ("yes", "no") else "OPEN"}
            for row in read_rows(f"{split}.csv")
        ]
        Path(f"{part}.json").write_text(json.dumps(rows))
    script = runpy.run_path(str(ROOT / "examples/slake_in_two_batches.py"))
    script["write"](Path(), Path("images"), Path("study"))
    with chdir("study"):
        save_files_shown(RESEARCH)
        said = run([line for lines in commands_on(RESEARCH) for line in lines], tiny)
        assert len(read_rows("errors.xlsx")) == 9
    assert re.findall(r"Extracting (\d+) images", said) == ["16", "8"]
    assert all(text in said for text in ("merged by spellings.csv", "3 seeds", "By modality"))


@pytest.mark.parametrize(("page", "lines"), [*blocks()])
def test_a_block_runs_as_it_is_written(page, lines, request, tiny):
    save_files_shown(page)
    text = "\n".join(lines)
    if "coco/" in text and "download" not in text:
        drawn(Path.cwd(), "vqa2", "vqa")
        shutil.copy(next(Path("coco").rglob("*.jpg")), "photo.jpg")
        if "ablate" in text:
            ok("extract", "--images", "coco", *RESNET)
    elif "download" not in text:
        request.getfixturevalue("project" if re.search("e (fit|train)", text) else "trained")
        supply_placeholders()
        if re.search("pipeline extract|glimpses", text) and "--like" not in text:
            shutil.rmtree("features.zarr")
        if "--drop-damaged" in text:
            ok("extract", "--images", "images", *RESNET)
        if "glimpses" in text:
            ok("extract", "--images", "images", "--backbone", "siglip")
        if re.search("report.*runs/other", text):
            shutil.copytree("runs/default", "runs/other")
    run(lines, tiny)


def run(lines, tiny):
    """Return all that they printed."""
    pretrained, said = re.search("siglip|glimpses", " ".join(lines)), ""
    for line in lines:
        _, *words = shlex.split(line, comments=True)
        if ONLY_PARSED.search(line) or "attention2" in words:  # whose networks are the papers'
            for name in re.findall(r"\S+\.(?:tsv|h5)", line):
                Path(name).touch()
            main.get_command(click.Context(main), words[0]).make_context("", words[1:])
            continue
        if words[0] == "train" and words[1:2] == ["--data"]:  # such lines are alternatives
            shutil.rmtree("runs", ignore_errors=True)
        result = invoke(*words, *shrunk(words, tiny, pretrained))
        assert result.exit_code == 0, f"{line}\n{result.stderr}"
        said += result.output
    return said
