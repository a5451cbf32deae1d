"""Scoring an ONNX folder beside its run, through the folder's own answer.py.

The run may compute in int8 or bfloat16, which tips a few near ties. So the folder must give the
probabilities of the run's weights in float32, and only its score is compared with the run's own.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.options import DataOptions
from pipeline.data.pictures import Folders, Pictures
from pipeline.data.selection import chosen_split
from pipeline.data.splits import Located
from pipeline.errors import MissingPicturesError, PipelineError, StoreNeededError
from pipeline.export.graphs import INSTEAD
from pipeline.inference.evaluation import cautions, rule_for
from pipeline.inference.explanation import Explanation
from pipeline.inference.held_out import factors
from pipeline.inference.packing import probe_picture, probes
from pipeline.inference.predictor import TrainedRun
from pipeline.inference.unstored import locate_in
from pipeline.pictures.decoding import Job
from pipeline.pictures.formats import BadImageError
from pipeline.pictures.sources import read_all, source_of
from pipeline.runs.folder import Run, SavedModel
from pipeline.scoring.accuracy import question_scores
from pipeline.system.console import Progress, counted, say

MOST_PICTURES, MOST_QUESTIONS = 128, 2048
TOP = 5
# Features are rounded to 8 bits, and sums in another order tip one in 2,000 of them. With SigLIP
# that moves the usual probability by less than 0.00001, and the worst of thousands by 0.0005.
USUAL_GAP, LARGEST_GAP = 1e-4, 5e-3
STANDARD_ERRORS = 3.3  # near ties that tip either way get so far once in a thousand times
NAME_PICTURES = "Name the folder of the held-out pictures with --images DIR"


class Asked(NamedTuple):
    """A line of `answer.py --batch`."""

    image: str
    question: str
    choices: list[str]
    factors: tuple[float, ...] = ()


class HeldOut(NamedTuple):
    located: Located
    contents: list[bytes]  # of its pictures
    warnings: list[str]


def held_out(
    run: SavedModel[Run],
    model: TrainedRun,
    images: Sequence[str],
    split: str | None,
    options: DataOptions,
) -> HeldOut:
    """A sample of the split that `eval` would score."""
    try:
        pictures: Pictures = Folders(images) if images else run.first.open_store()
        if isinstance(pictures, Folders):
            located = locate_in(pictures, model, split, options)[1]
        else:
            located = chosen_split(run, pictures, split, options)[1]
    except MissingPicturesError as error:
        raise PipelineError(
            f"{error.problem} {NAME_PICTURES}, or choose another --split."
        ) from None
    except StoreNeededError:
        raise PipelineError(f"The store of {run.path} is gone or old. {NAME_PICTURES}.") from None
    if not located.split.answered:
        raise PipelineError(f"'{located.split.name}' has no answers. Choose another --split.")
    located, warnings = _known_choices(located, model)
    # Keys are hashes, so this is a random sample of whole pictures.
    rank = np.argsort(np.argsort(located.images.keys))[located.images.of_question]
    rows = np.argsort(rank, kind="stable")[: min(MOST_QUESTIONS, (rank < MOST_PICTURES).sum())]
    located = located.take(rows)
    names = located.images.names
    read = read_all({n: source_of(pictures.index[n].origin, n) for n in names}, bytes, "Reading")
    for name, content in read.items():
        if isinstance(content, BadImageError):
            raise PipelineError(f"Cannot use the image {name}: {content}. {NAME_PICTURES}.")
    warnings += cautions(run, model, located, pictures)[1]
    return HeldOut(located, [read[name] for name in names], warnings)  # type: ignore[misc]


def _known_choices(located: Located, model: TrainedRun) -> tuple[Located, list[str]]:
    listed = located.table["choices"].to_pylist()
    known = np.array([(model.vocabulary.answer_numbers(some) >= 0).all() for some in listed])
    if known.all():
        return located, []
    warning = (
        f"{counted(int((~known).sum()), 'question')} of the {len(known):,} in "
        f"'{located.split.name}' offer a choice that was never a training answer, which the ONNX "
        "folder refuses"
    )
    if not known.any():
        raise PipelineError(f"{warning}. {INSTEAD}")
    say(f"WARNING: {warning}, so they are not scored.")
    return located.take(np.flatnonzero(known)), [f"{warning}."]


def write_samples(folder: Path, exact: TrainedRun) -> None:
    """Made up, since the folder is handed on. They reach new words and choices, as data may not."""
    (samples := folder / "samples").mkdir()
    probe_picture().save(samples / "picture.png")
    asked = [
        Asked("picture.png", *one) for one in zip(*probes(exact.vocabulary, False), strict=True)
    ]
    replies = list(_replies(folder, samples, asked))
    (samples / "outputs.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in replies))
    _compare(asked, replies, _explained(exact, samples, asked, "Checking the samples"))


def score(folder: Path, model: TrainedRun, exact: TrainedRun, held: HeldOut) -> dict[str, Any]:
    """`exact` is `model` in float32."""
    located, table = held.located, held.located.table
    rows = located.images.of_question, table["question"].to_pylist(), table["choices"].to_pylist()
    # As in `eval`, a picture of val is left to the members that never saw it. In the graph a factor
    # above 1 also rules out that member's untrained answers, which must stay when they are choices.
    each = factors(model.saved, located.images)
    asked = [
        Asked(str(at), text, some, tuple(each[at].clip(0, 1 if some else None).tolist()))
        for at, text, some in zip(*rows, strict=True)
    ]
    with TemporaryDirectory() as name:
        for at, content in enumerate(held.contents):
            Path(name, str(at)).write_bytes(content)
        own = _explained(model, Path(name), asked, "Asking the run")
        wide = _explained(exact, Path(name), asked, "Asking it in float32")
        replies = list(_replies(folder, Path(name), asked))
    if (usual := np.median(gaps := _compare(asked, replies, wide))) > USUAL_GAP:
        raise _unlike("most questions", f"a probability differs by {usual:.2g}")
    answers = [one["answers"][0]["answer"] for one in replies], [e.answers[0].answer for e in own]
    rule = rule_for(model.saved.first.manifest, located.split)
    ours, theirs = (question_scores(located.split, each, rule) for each in answers)
    overall, run_overall = (round(100 * float(each.mean()), 2) for each in (ours, theirs))
    if beyond_chance(ours - theirs, located.images.of_question):
        raise PipelineError(
            f"The ONNX folder would score {overall:.2f} and the run scores {run_overall:.2f}, "
            f"which rounding does not explain. Nothing was written. {INSTEAD}"
        )
    return {
        "split": located.split.name,
        "questions": len(asked),
        "images": len(held.contents),
        "overall": overall,
        "run_overall": run_overall,
        "changed": int(np.not_equal(*answers).sum()),
        "largest_difference": max(gaps),
        "warnings": held.warnings,
    }


def beyond_chance(gains: NDArray, picture_of: NDArray) -> bool:
    """Rounding wins as many questions as it loses, and a picture's questions move together."""
    by_picture = np.bincount(picture_of, gains)
    return bool(abs(by_picture.sum()) > STANDARD_ERRORS * np.linalg.norm(by_picture))


def _compare(asked: list[Asked], replies: list[Any], expected: list[Explanation]) -> list[float]:
    """For each question, the largest difference in a probability."""
    gaps = []
    for one, reply, wanted in zip(asked, replies, expected, strict=True):
        subject = f"'{one.question[:60]}'"
        if "error" in reply:
            raise _unlike(subject, reply["error"].rstrip("."))
        chances = {answer.answer: answer.probability for answer in wanted.answers}
        # By rank and by name: near ties may swap, but no better answer may be missing.
        each = [
            abs(found["probability"] - chance)
            for found, ranked in zip(reply["answers"], wanted.answers, strict=False)
            for chance in (ranked.probability, chances.get(found["answer"], 0))
        ]
        gaps.append(float(np.max(each)))
        if not gaps[-1] <= LARGEST_GAP:
            raise _unlike(subject, f"a probability differs by {gaps[-1]:.2g}")
        for key in ("unknown_words", "unfamiliar"):
            if reply[key] != (theirs := list(getattr(wanted, key))):
                raise _unlike(subject, f"`{key}` is {reply[key]}, and should be {theirs}")
    return gaps


def _unlike(subject: str, fault: str) -> PipelineError:
    return PipelineError(
        f"The ONNX folder would not answer {subject} as its run does: {fault}. Nothing was "
        f"written. {INSTEAD}"
    )


def _explained(model: TrainedRun, place: Path, asked: list[Asked], title: str) -> list[Explanation]:
    numbers = {name: at for at, name in enumerate(dict.fromkeys(one.image for one in asked))}
    jobs, found = [Job(name, source_of(place, name)) for name in numbers], {}
    with Progress(title, len(asked), "questions") as progress:
        for kind in dict.fromkeys(one.factors for one in asked):
            rows = [row for row, one in enumerate(asked) if one.factors == kind]
            images, questions, choices, _ = zip(*(asked[row] for row in rows), strict=True)
            some = model.reweighted(np.array(kind, np.float32)) if kind else model
            each = [numbers[name] for name in images], questions, choices
            with closing(some.answer_rows(jobs, *each, 4 * TOP)) as answered:
                for at, explained in answered:
                    if explained.error:
                        raise PipelineError(f"{explained.error} Mend that, or use another --split.")
                    found[rows[at]] = explained
                    progress.advance(1)
    return [found[row] for row in range(len(asked))]


def _replies(folder: Path, place: Path, asked: list[Asked]) -> Iterator[dict[str, Any]]:
    """`place` has the pictures."""
    inputs, count = place / "inputs.jsonl", 0
    inputs.write_text("".join(f"{json.dumps(one._asdict())}\n" for one in asked))
    command = [sys.executable, "-B", folder / "answer.py", "--batch", inputs]
    with (
        Progress("Asking ONNX Runtime", len(asked), "questions") as progress,
        subprocess.Popen(command, stdout=subprocess.PIPE) as process,  # type: ignore[arg-type]
    ):
        for line in process.stdout or ():
            yield json.loads(line)
            count += 1
            progress.advance(1)
    if count < len(asked):
        raise PipelineError(f"ONNX Runtime cannot run this model. Nothing was written. {INSTEAD}")
