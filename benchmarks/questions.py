"""Made-up questions with VQA v2's proportions: its lengths, repeats, and long tails of words."""

import csv
import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.photos import name

PER_IMAGE = 5.4
VQA_TRAIN, VQA_VAL, VQA_IMAGES = 443_757, 214_354, 123_287
NOUNS = (
    "man woman child dog cat horse bird cow bus train plane boat car bike table chair bed sofa "
    "lamp door window wall floor shelf plate cup bottle pizza cake apple shirt hat ball kite sign "
    "clock tree field street water sky"
)
QUALITIES = "white black red blue green yellow brown small large old wooden empty round tall open"
FORMS = (
    ("yes/no", "is the", "Is the {thing} {quality}?"),
    ("yes/no", "is there a", "Is there a {quality} {thing} near the {noun}?"),
    ("number", "how many", "How many {thing} are there?"),
    ("other", "what is", "What is on the {quality} {thing}?"),
    ("other", "what color is the", "What color is the {thing}?"),
)
LONG = "What is on the left side of the {quality} {thing} behind the {noun}?"  # as DAQUAR's are


def _word(number: int) -> str:
    """Common nouns first, and then compounds of them without end."""
    nouns = NOUNS.split()
    rest, last = divmod(number, len(nouns))
    return (_word(rest - 1) if rest else "") + nouns[last]


def _asked(seed: str, count: int, long: bool = False) -> Iterator[tuple[str, str, str, list[str]]]:
    """Answer type, question type, question and ten answers. A third of the questions differ."""
    chance, kinds = random.Random(seed), min(20_000, 10 + count // 20)
    while True:
        own = random.Random(chance.randrange(1 + count // 3))
        answer_type, question_type, form = own.choice(FORMS)
        words = {"quality": own.choice(QUALITIES.split()), "noun": own.choice(NOUNS.split())}
        thing = _word(int((40 if long else kinds) ** own.random()))
        if answer_type == "other":
            usual, odd = (_word(int(kinds ** chance.random())) for _ in range(2))
        else:
            usual, odd = chance.sample(["yes", "no"] if answer_type == "yes/no" else "012345", 2)
        agreeing = chance.randint(6, 10)
        answers = [usual] * agreeing + [odd] * (10 - agreeing)
        text = (LONG if long else form).format(thing=thing, **words)
        yield answer_type, question_type, text, answers


def tables(work: Path, images: int, each: float) -> Path:
    """train.csv and val.csv, which has a quarter of the pictures. More than VQA's are longer."""
    target, count = work / f"tables-{images}-{each}", round(images * each)
    target.mkdir(exist_ok=True)
    splits: dict[str, list[tuple[str, ...]]] = {"train": [], "val": []}
    for n, (_, _, text, answers) in enumerate(islice(_asked("", count, each > PER_IMAGE), count)):
        image = n * images // count
        splits["val" if image % 4 == 3 else "train"].append((name(image), text, answers[0]))
    for split, rows in splits.items():
        write_table(target / f"{split}.csv", rows)
    return target


def write_table(path: Path, rows: list[tuple[str, ...]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "question", "answer"), *rows])
    return path


def read_table(path: Path) -> list[tuple[str, ...]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [(row["image"], row["question"], row["answer"]) for row in csv.DictReader(file)]


def official(work: Path, counts: dict[str, int], images: int) -> Path:
    """VQA v2's files, about `images` pictures, with a file of answers beside the folder."""
    target = work / f"vqa-{'-'.join(map(str, counts.values()))}-{images}"
    if target.exists():
        return target
    partial, first, total = target.with_suffix(".partial"), 0, sum(counts.values())
    partial.mkdir(exist_ok=True)
    for split, count in counts.items():
        asked, notes, given = [], [], []
        for n, (kind, start, text, answers) in enumerate(
            islice(_asked(split, total), count), first
        ):
            keys = {"question_id": n, "image_id": n * images // total}
            people = [
                {"answer": answer, "answer_confidence": "yes", "answer_id": person}
                for person, answer in enumerate(answers, 1)
            ]
            types = {"answer_type": kind, "question_type": start}
            asked.append(keys | {"question": text})
            notes.append(keys | types | {"multiple_choice_answer": answers[0], "answers": people})
            given.append({"question_id": n, "answer": answers[-1]})
        _write(partial / f"v2_OpenEnded_mscoco_{split}2014_questions.json", {"questions": asked})
        _write(partial / f"v2_mscoco_{split}2014_annotations.json", {"annotations": notes})
        _write(results(target, split), given)
        first += count
    return partial.rename(target)


def results(folder: Path, split: str) -> Path:
    return folder.with_name(f"{folder.name}-{split}.json")


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content))
