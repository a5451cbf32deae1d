"""The labels that a model most firmly disagrees with. It must not have been trained on them."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.options import DataOptions
from pipeline.data.selection import chosen_split
from pipeline.errors import PipelineError
from pipeline.inference.evaluation import Answered, evaluate_on, open_stores
from pipeline.questions.dataset import DataSet
from pipeline.scoring.writers import Content
from pipeline.system.console import silenced

MOST = 100
COLUMNS = ("file", "row", "image", "question", "answer", "prediction", "confidence")
Dispute = dict[str, Any]


def file_names(data: DataSet) -> list[str]:
    """With as many of their folders as it takes to tell first/labels.csv from later/labels.csv."""
    paths, depth = [source.path.absolute() for source in data.sources], 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def disputes_in(done: Answered) -> list[Dispute]:
    wrong = np.flatnonzero(done.scores == 0)
    rows = wrong[np.argsort(-done.confidence[wrong], kind="stable")[:MOST]]
    files = file_names(done.data)
    return [
        {
            "file": files[record["file"]],
            "row": record["row"] or record["record"] + 1,
            "image": record["image_name"] or record["image"],
            "question": record["question"],
            "answer": " | ".join(dict.fromkeys(record["answers"])),
            "prediction": done.answers[row],
            "confidence": round(float(done.confidence[row]), 6),
        }
        for row, record in zip(
            rows, done.split.as_written().table.take(rows).to_pylist(), strict=True
        )
    ]


def firmest(parts: Iterable[list[Dispute]]) -> list[Dispute]:
    return sorted((one for part in parts for one in part), key=lambda one: -one["confidence"])[
        :MOST
    ]


def as_content(disputes: list[Dispute]) -> Content:
    return Content(COLUMNS, lambda: ([one[name] for name in COLUMNS] for one in disputes), None)


def disputed_labels(done: Answered) -> dict[str, Any]:
    """Among those of the run's own labels that it can answer unseen, whichever split `done` is.

    Never the test set's: mending only those that a model disputes would flatter it.
    """
    run, found = done.run, dict[str, list[Dispute]]()
    options = DataOptions(answer_map=done.split.answer_map)
    for name in ["train"] * bool(run.first.manifest.division.parts) + ["val"]:
        with suppress(PipelineError), silenced(keep_progress=True):  # its data may have gone
            held = done
            if name == "train" or not (done.is_own and done.split.name == name):
                stores = open_stores(run, None)
                data, located, _ = chosen_split(run, stores[0], name, options)
                held = evaluate_on(run, done.model, data, located, stores, train_too=True)
            is_seen = held.overlap and 2 * held.overlap.questions > len(held.split)
            if not (is_seen or (name == "val" and held.data.held_back)):
                found[name] = disputes_in(held)
    return {"disputed": firmest(found.values()), "disputed_in": list(found)}
