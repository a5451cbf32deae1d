"""python -m benchmarks.limits: what models call unfamiliar, and whether their maps are evidence.

Each RUN lies in FOLDER/runs/, beside whose images/ is a test.csv with `image` and `question`.
"""

import csv
from pathlib import Path
from string import ascii_lowercase

import click
import numpy as np
from PIL import Image, ImageDraw

import pipeline
from pipeline.data.images import Encoded
from pipeline.inference import evidence, familiarity
from pipeline.inference.arguments import job_for
from pipeline.scoring.intervals import paired_difference
from pipeline.system.console import silenced

OTHER_SCRIPTS = (
    "这张图片里有什么？|肺健康吗？|图片中最大的器官是什么|桌子上有什么|这是CT吗?|Что на столе?|"
    "Лёгкие здоровы?|Какого цвета автобус?|ما لون الحافلة؟|هل الرئة سليمة؟|Τι υπάρχει στο τραπέζι;|"
    "テーブルの上に何がありますか？|폐는 건강합니까?|मेज़ पर क्या है?|מה יש על השולחן?|บนโต๊ะมีอะไร"
)
BLANKS = (0, 30, 128, 220, 255, (200, 30, 30), (20, 40, 200), (240, 230, 200))
NOISES = [(side, side, *bands) for side in (32, 224, 512, 1024) for bands in ((), (3,))]
RUN = click.Path(exists=True, file_okay=False, path_type=Path)


def rows_of(run: Path) -> list[dict[str, str]]:
    with (run.resolve().parents[1] / "test.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("runs", nargs=-1, required=True, type=RUN)
def floors(runs: tuple[Path, ...]) -> None:
    """The percentage of each test split, and of odd inputs, that each run flags.

    The runs must have one encoder, since each is shown the features in the others' stores.
    """
    random, models = np.random.default_rng(0), [pipeline.load_run(run) for run in runs]
    texts = {str(run): [row["question"] for row in rows_of(run)] for run in runs}
    texts["other scripts"] = OTHER_SCRIPTS.split("|")
    texts["random letters"] = [
        " ".join(
            "".join(random.choice([*ascii_lowercase], n)) for n in random.integers(2, 9, words)
        )
        for words in random.integers(1, 7, 200)
    ]
    pictures = {}
    for run, model in zip(runs, models, strict=True):
        store = model.members[model.familiar_member].open_store()
        pictures[str(run)] = store, store.keys([row["image"] for row in rows_of(run)])
    for name, arrays in {
        "blank": [np.full((224, 224, 3), colour, np.uint8) for colour in BLANKS],
        "noise": [random.integers(0, 256, shape, np.uint8) for shape in NOISES],
    }.items():
        made = evidence.encoded(models[0], [*map(job_for, arrays)])
        features = {str(number): one[0] for number, one in enumerate(made)}
        pictures[name] = Encoded(features), [*features]
    vectors = {}  # one encoder, so each set of questions is read once
    for run, model in zip(runs, models, strict=True):
        click.echo(f"\n{run}\n  {'pictures':>8} {'questions':>9} {'either':>6}")
        known, frozen = model.familiarity, model.frozen[model.familiar_member]
        for name in pictures | texts:
            far = [None, None]
            if name in pictures:
                source, keys = pictures[name]
                keys, key_of = np.unique(keys, return_inverse=True)
                far[0] = familiarity.far_pictures(known, source, keys.tolist())[key_of]
            if name in texts:
                some, text_of = np.unique(texts[name], return_inverse=True)
                if frozen.sentences and name not in vectors:
                    with silenced():
                        vectors[name] = frozen.sentences(some.tolist())
                asked = (frozen.vocabulary, some.tolist(), vectors.get(name))
                far[1] = familiarity.far_questions(known, *asked)[text_of]
            far.append(far[0] | far[1] if name in pictures and name in texts else None)
            cells = ["" if one is None else f"{100 * one.mean():.1f}" for one in far]
            click.echo("  {:>8} {:>9} {:>6}  {}".format(*cells, name))


@main.command()
@click.argument("run", type=RUN)
@click.option("--images", default=30, help="Test pictures, chosen at random.  [default: 30]")
@click.option("--questions", default=3, help="The most on each picture.  [default: 3]")
def maps(run: Path, images: int, questions: int) -> None:
    """The answer's fall in probability when its map's peak is covered, and a random place.

    The cover is a grey disc on the full picture, and so not the one that made the map.
    """
    random, model, by_image = np.random.default_rng(0), pipeline.load_run(run), {}
    for row in rows_of(run):
        by_image.setdefault(row["image"], []).append(row["question"])
    falls = []
    for number, name in enumerate(random.permutation(sorted(by_image))[:images]):
        picture = Image.open(run.resolve().parents[1] / "images" / name).convert("RGB")
        asked = random.permutation(by_image[name])[:questions].tolist()
        for found in model.explain(picture, asked, evidence=True):
            cells = int(found.evidence.argmax()), int(random.integers(found.evidence.size))
            covered = [_with_disc(picture, cell) for cell in cells]
            best, every = found.answers[0], len(model.vocabulary.answers)
            after = [
                next(one.probability for one in again.answers if one.answer == best.answer)
                for again in model.explain(covered, found.question, every, evidence=False)
            ]
            falls.append([number, found.evidence.max(), *(best.probability - p for p in after)])
    for title, least in (("all answers", 0), ("those whose map the page shows", 0.02)):
        owner, _, peak, other = np.array([fall for fall in falls if fall[1] >= least]).T
        click.echo(
            f"{title} ({len(peak)}): the peak {100 * peak.mean():.1f} points, a random place "
            f"{100 * other.mean():.1f}; difference {paired_difference(peak, other, owner)}"
        )


def _with_disc(picture: Image.Image, cell: int) -> Image.Image:
    (row, column), copy = divmod(cell, evidence.SIDE), picture.copy()
    width, height = (length / evidence.SIDE for length in picture.size)
    box = (column * width, row * height, (column + 1) * width, (row + 1) * height)
    ImageDraw.Draw(copy).ellipse(box, (128, 128, 128))
    return copy


if __name__ == "__main__":
    main()
