"""Drawn scenes of coloured shapes, with questions that only the picture can answer."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image, ImageDraw

SIDE, CELLS, SMOOTHING = 224, 3, 2
COLORS = {
    "red": (215, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 205, 30),
    "purple": (150, 50, 190),
}
SHAPES = ("circle", "square", "triangle")
RELATIONS = {"left of": (-1, 0), "right of": (1, 0), "above": (0, -1), "below": (0, 1)}


class Thing(NamedTuple):
    color: str
    shape: str
    cell: tuple[int, int]
    x: float
    y: float
    radius: float


class Question(NamedTuple):
    text: str
    answer: str
    question_type: str
    answer_type: str
    about: Thing | None  # the one thing that holds the answer


def arrange(chance: random.Random) -> list[Thing]:
    """Two to four things, each in its own colour and its own cell of a grid."""
    count, cell = chance.choice((2, 3, 4)), SIDE / CELLS
    cells = chance.sample([(x, y) for x in range(CELLS) for y in range(CELLS)], count)
    return [
        Thing(
            color,
            chance.choice(SHAPES),
            (column, row),
            (column + chance.uniform(0.4, 0.6)) * cell,
            (row + chance.uniform(0.4, 0.6)) * cell,
            chance.uniform(0.28, 0.36) * cell,
        )
        for color, (column, row) in zip(chance.sample(list(COLORS), count), cells, strict=True)
    ]


def draw(things: list[Thing], chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE * SMOOTHING,) * 2, (chance.randint(215, 245),) * 3)
    pen = ImageDraw.Draw(image)
    for thing in things:
        x, y, radius = (SMOOTHING * value for value in (thing.x, thing.y, thing.radius))
        if thing.shape == "circle":
            pen.circle((x, y), radius, COLORS[thing.color])
        else:
            sides = 4 if thing.shape == "square" else 3
            pen.regular_polygon((x, y, radius * math.sqrt(1.4)), sides, fill=COLORS[thing.color])
    return image.reduce(SMOOTHING)


def questions(things: list[Thing], chance: random.Random) -> Iterator[Question]:
    shapes = [thing.shape for thing in things]
    for thing in things:
        if shapes.count(thing.shape) == 1:
            text = f"What color is the {thing.shape}?"
            yield Question(text, thing.color, "color", "other", thing)
    for thing in chance.sample(things, min(2, len(things))):
        text = f"What shape is the {thing.color} thing?"
        yield Question(text, thing.shape, "shape", "other", thing)
    yield Question("How many things are there?", str(len(things)), "count", "number", None)
    shape = chance.choice(SHAPES)
    yield Question(
        f"How many {shape}s are there?", str(shapes.count(shape)), "count", "number", None
    )
    by_cell = {thing.cell: thing for thing in things}
    neighbours = [
        (thing, relation, by_cell[cell])
        for thing in things
        for relation, (right, down) in RELATIONS.items()
        if (cell := (thing.cell[0] + right, thing.cell[1] + down)) in by_cell
    ]
    for thing, relation, other in neighbours:
        text = f"What color is just {relation} the {thing.color} thing?"
        yield Question(text, other.color, "relation", "other", other)
