"""Running commands, and a tiny project to run them on."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from pipeline.cli.group import main

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
# Quick, and needs no download: 4×4 locations of 128 channels.
TINY = ("--backbone", "resnet18", "--weights", "random", "--stage", "2", "--size", "32")
COMMAND = (sys.executable, "-m", "pipeline")


def invoke(*arguments):
    return CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)


def ok(*arguments):
    """Run a command with --json, and return what it printed."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refused(*arguments):
    """Run a command that must fail, and return its message."""
    result = invoke(*arguments)
    assert result.exit_code != 0, result.output
    return result.stderr


def spawn(*arguments, **options):
    """Run a command in a process of its own."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def picture(seed, color=(128, 128, 128), size=(48, 40)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((np.array(color) + noise).clip(0, 255).astype(np.uint8))


def write_pictures(folder, count, first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        picture(number).save(Path(folder, f"{number}.png"))


def write_project(folder, images=24):
    """Tinted pictures, and questions on their tint in train.csv, val.csv and test.csv."""
    (folder / "images").mkdir(parents=True)
    chance, rows = random.Random(0), {"train": [], "val": [], "test": []}
    for number in range(images):
        color, other = list(COLORS)[number % 3], chance.choice(list(COLORS))
        picture(number, COLORS[color]).save(folder / "images" / f"{number}.png")
        split = "test" if number < 3 else "val" if number < 9 else "train"
        rows[split] += [
            f"{number}.png,What color is it?,{color}",
            f"{number}.png,Is this picture mostly {other}?,{'yes' if other == color else 'no'}",
            f"{number}.png,Name the tint,{color}",
        ]
    for split, lines in rows.items():
        (folder / f"{split}.csv").write_text("\n".join(["image,question,answer", *lines, ""]))


def relative_error(value, reference):
    return float((value - reference).norm() / reference.norm())


def settings(**values):
    return [part for key, value in values.items() for part in ("--set", f"{key}={value}")]


# A quick model that needs no download.
SMALL = settings(word_vectors="none", scales=3, classifier_width=32)
