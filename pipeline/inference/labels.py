"""The answers that a run was last scored against, so that an edit cannot pass for a gain."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pipeline.data.provenance import column_hashes, fingerprints
from pipeline.inference.evaluation import Answered
from pipeline.questions.table import flat_answers
from pipeline.system.console import say
from pipeline.system.files import write_bytes

SCORED = "scored_labels.bin"  # for each question, a hash of it and one of it with its answers


def with_changes_noted[Done: Answered](done: Done) -> Done:
    """A question is known by its words and its picture, in whatever file it stands."""
    if not (done.run.path.is_dir() and done.split.answered):
        return done
    asked = fingerprints(done.split.table["question"], done.located.images).view("<u8")
    answers, owner = flat_answers(done.split.as_written().table)
    labelled = asked.copy()
    np.add.at(labelled, owner, column_hashes(answers))
    path, earlier = done.run.path / SCORED, np.empty((0, 2), "<u8")
    with suppress(OSError, ValueError):
        earlier = np.frombuffer(path.read_bytes(), "<u8").reshape(-1, 2)
    changed = np.flatnonzero(np.isin(asked, earlier[:, 0]) & ~np.isin(labelled, earlier[:, 1]))
    kept = [earlier[~np.isin(earlier[:, 0], asked)], np.stack([asked, labelled], 1)]
    with suppress(OSError):  # scoring needs no write access
        write_bytes(path, np.concatenate(kept).tobytes())
    if not len(changed):
        return done
    first = done.split.table.slice(changed[0], 1).to_pylist()[0]
    warning = (
        f"The labels of {len(changed):,} of the {len(asked):,} questions of '{done.split.name}' "
        f"have changed since {done.run.path} was last scored on them, such as that of "
        f"'{first['question'][:80]}' about {first['image']}. Earlier scores are not comparable."
    )
    say(f"WARNING: {warning}")
    return replace(done, warnings=[*done.warnings, warning])
