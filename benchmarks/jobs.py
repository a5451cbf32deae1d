"""Jobs of a realistic size, made from a few real photos and real questions."""

import base64
import gzip
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops

QUESTIONS_PER_IMAGE = 5.4  # as in VQA v2


def photos(source: Path, folder: Path, count: int) -> Path:
    """Shifted copies, so that no two have the same content."""
    target, originals = folder / f"photos-{count}", sorted(source.rglob("*.jpg"))
    target.mkdir(parents=True, exist_ok=True)

    def make(number: int) -> None:
        path, (shift, which) = target / f"{number:012d}.jpg", divmod(number, len(originals))
        if not path.exists():
            original = Image.open(originals[which])
            shifted = ImageChops.offset(original, shift, 3 * shift + shift // 97)
            scratch = folder / f"{number}.partial"  # so that a killed job leaves no half photo
            shifted.save(scratch, "JPEG", quality=95)
            scratch.rename(path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(make, range(count)))
    return target


def questions(source: Path, folder: Path, counts: dict[str, int], images: int) -> Path:
    """VQA v2's files: the source's questions and answers, repeated and dealt out to `images`."""
    target = folder / f"vqa-{'-'.join(map(str, counts.values()))}-{images}"
    if target.exists():
        return target
    target.mkdir(parents=True)
    asked = _load(next(source.glob("*questions.json.gz")))["questions"]
    text = {question["question_id"]: question["question"] for question in asked}
    notes = _load(next(source.glob("*annotations.json.gz")))["annotations"]
    for split, count in counts.items():
        chosen = list(islice(cycle(notes), count))
        ids = [
            {"question_id": n, "image_id": int(n / QUESTIONS_PER_IMAGE) % images}
            for n in range(count)
        ]
        pairs = list(zip(chosen, ids, strict=True))
        _write(
            target / f"v2_OpenEnded_mscoco_{split}2014_questions.json",
            "questions",
            [keys | {"question": text[note["question_id"]]} for note, keys in pairs],
        )
        annotations = [note | keys for note, keys in pairs]
        _write(target / f"v2_mscoco_{split}2014_annotations.json", "annotations", annotations)
        given = [
            {"question_id": n, "answer": a["answers"][0]["answer"]} for n, a in enumerate(chosen)
        ]
        (target / f"answers-{split}.txt").write_text(json.dumps(given))
    return target


def boxes(path: Path, count: int) -> Path:
    """Bottom-up features in the original layout, with random values of which half are zero."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for number in range(count):
            arrays = (random.standard_normal((36, n), np.float32).clip(0) for n in (4, 2048))
            file.write(b"%d\t640\t480\t36\t%b\t%b\n" % (number, *map(base64.b64encode, arrays)))
    return path


def _load(path: Path) -> Any:
    return json.loads(gzip.decompress(path.read_bytes()))


def _write(path: Path, key: str, records: Sequence[Any]) -> None:
    path.write_text(json.dumps({key: records}))
