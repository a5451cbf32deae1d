"""python -m benchmarks.limits: what models call unfamiliar, and whether their maps are evidence.

Each RUN lies in FOLDER/runs/, beside whose images/ is a test.csv with `image` and `question`.
"""

import csv
from pathlib import Path
from string import ascii_lowercase

import click
import numpy as np
from PIL import Image

import pipeline
from pipeline.data.images import Encoded
from pipeline.inference import evidence, familiarity
from pipeline.inference.arguments import Question, job_for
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
@click.option("--images", default=16, help="Test pictures, chosen at random.  [default: 16]")
def maps(run: Path, images: int) -> None:
    """The answer's fall in probability when its map's peak is covered, and any part on average.

    The cover is a grey square on the full picture, and so not the one that made the map.
    """
    model, by_image, falls = pipeline.load_run(run), {}, []
    for row in rows_of(run):
        by_image.setdefault(row["image"], []).append(row["question"])
    for number, name in enumerate(np.random.default_rng(0).permutation(sorted(by_image))[:images]):
        picture = Image.open(run.resolve().parents[1] / "images" / name).convert("RGB")
        copies = [job_for(_with_square(picture, part)) for part in range(evidence.SIDE**2)]
        covered = evidence.encoded(model, copies)
        for found in model.explain(picture, by_image[name], evidence=True):
            best = found.answers[0]
            after = evidence.chances(model, covered, Question(found.question), best.answer)
            fall = best.probability - np.array(after)
            falls.append([number, found.evidence.max(), fall[found.evidence.argmax()], fall.mean()])
    for title, least in (("all answers", 0), ("those whose map the page shows", 0.02)):
        owner, _, peak, other = np.array([fall for fall in falls if fall[1] >= least]).T
        click.echo(
            f"{title} ({len(peak)}): the peak {100 * peak.mean():.1f} points, a random place "
            f"{100 * other.mean():.1f}; difference {paired_difference(peak, other, owner)}"
        )


def _with_square(picture: Image.Image, part: int) -> Image.Image:
    (y, x), copy = divmod(part, evidence.SIDE), picture.copy()
    box = np.tile(picture.size, 2) * (x, y, x + 1, y + 1) // evidence.SIDE
    copy.paste((128, 128, 128), tuple(box.tolist()))
    return copy


if __name__ == "__main__":
    main()
