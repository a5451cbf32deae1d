"""The demo's scenes in VQA v2's official files and layout."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from pipeline.cli.demo.scenes import Question, Thing, arrange, draw, questions
from pipeline.errors import PipelineError
from pipeline.system.files import write_bytes

MARK = ".pipeline-demo"
FIRST_ID = {"train": 1, "val": 1_000_001}


def scenes(split: str, count: int) -> Iterator[tuple[int, list[Thing], list[Question]]]:
    """The same scenes on every machine."""
    for image_id in range(FIRST_ID[split], FIRST_ID[split] + count):
        chance = random.Random(image_id)
        things = arrange(chance)
        yield image_id, things, list(questions(things, chance))


def image_path(folder: Path, split: str, image_id: int) -> Path:
    return folder / "coco" / f"{split}2014" / f"COCO_{split}2014_{image_id:012d}.jpg"


def write_data(folder: Path, counts: dict[str, int]) -> None:
    """Write coco/ and vqa/. The names are those of the real data, so never over anything else."""
    mark, content = folder / MARK, json.dumps(counts)
    if any(folder.glob("*")) and not (mark.exists() and mark.read_text() == content):
        raise PipelineError(
            f"{folder} holds other files than this demo's. Choose a new folder with --folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    mark.write_text(content)
    for split, count in counts.items():
        asked, answered = [], []
        for image_id, things, scene_questions in scenes(split, count):
            (path := image_path(folder, split, image_id)).parent.mkdir(parents=True, exist_ok=True)
            draw(things, random.Random(image_id)).save(path, quality=92)
            for number, question in enumerate(scene_questions):
                ids = {"image_id": image_id, "question_id": image_id * 1000 + number}
                asked.append(ids | {"question": question.text})
                answered.append(ids | _annotation(question))
        for name, key, records in (
            (f"v2_OpenEnded_mscoco_{split}2014_questions.json", "questions", asked),
            (f"v2_mscoco_{split}2014_annotations.json", "annotations", answered),
        ):
            header = {"info": {"description": "Drawn scenes"}, "license": {}, "data_type": "mscoco"}
            header |= {"task_type": "Open-Ended", "data_subtype": f"{split}2014"}
            write_bytes(folder / "vqa" / name, json.dumps(header | {key: records}).encode())


def _annotation(question: Question) -> dict[str, object]:
    given = {"answer": question.answer, "answer_confidence": "yes"}
    return {
        "question_type": question.question_type,
        "answer_type": question.answer_type,
        "multiple_choice_answer": question.answer,
        "answers": [given | {"answer_id": number} for number in range(1, 11)],
    }


def best_guessing(split: str, count: int) -> dict[str, float]:
    """The most that the question alone can score, by question type and overall.

    Each wording gets its commonest answer in this very split, so no blind model can do better.
    """
    answers: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for _, _, scene_questions in scenes(split, count):
        for question in scene_questions:
            answers[question.question_type, question.text][question.answer] += 1
    right, asked = Counter[str](), Counter[str]()
    for (question_type, _), counted in answers.items():
        for group in (question_type, "overall"):
            right[group] += max(counted.values())
            asked[group] += counted.total()
    return {group: round(100 * right[group] / asked[group], 2) for group in asked}
