"""Scoring a run of `fit` on pictures that most of its members have learnt from.

Each member holds out another part of train and val. A question about such a picture is answered
by those that held it out, with their weights raised to make up for the others.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data import provenance
from pipeline.data.images import Images
from pipeline.data.splits import Located
from pipeline.runs.folder import TRAINED_ON, Run, SavedModel
from pipeline.system.console import counted


def factors(run: SavedModel[Any], images: Images, train_too: bool = False) -> NDArray:
    """(pictures, members): what to multiply each member's weight by. Most rows are all 1.

    The other rows are those of val's pictures. Train's count as trained on, unless `train_too`.
    """
    usual = np.ones((len(images.keys), len(run.members)), np.float32)
    if not (isinstance(run.first, Run) and run.first.manifest.division.parts):
        return usual
    records = [member.tensors(TRAINED_ON)[0] for member in run.members]
    unseen = np.stack([~provenance.among(images.keys, seen["images"]) for seen in records], 1)
    apart = unseen.any(1) & (train_too | provenance.among(images.keys, records[0]["val_images"]))
    usual[apart] = unseen[apart] / unseen[apart].mean(1, keepdims=True)
    return usual


def overlap(run: SavedModel[Run], located: Located, train_too: bool = False) -> provenance.Overlap:
    """With what the members that answer were trained on."""
    by_all = (factors(run, located.images, train_too) == 1).all(1)[located.images.of_question]
    if not by_all.any():
        return provenance.Overlap(0, 0)
    rest = located.take(np.flatnonzero(by_all))
    return provenance.overlap(provenance.trained_on(run), rest.table, rest.images)


def changed_val_note(run: SavedModel[Run], located: Located) -> str | None:
    """Pictures are known by their content, so one that was saved again would pass for new."""
    seen, keys = provenance.trained_on(run), located.images.keys
    if located.split.name != "val" or not provenance.lost_images(seen, keys, "val_images"):
        return None
    if not (new := int((~provenance.among(keys, seen["images"])).sum())):
        return None
    return (
        f"also learnt from the pictures of its val, and {counted(new, 'picture')} of this val "
        "took the place of those. If they are edited copies, the score is too high."
    )


def shared_test_note(run: SavedModel[Run], located: Located) -> str | None:
    """The docs send users to the test split to judge `predict` and packs."""
    if not located.split.name.startswith("test"):
        return None
    if not (shared := int((factors(run, located.images) != 1).any(1).sum())):
        return None
    return (
        f"learnt from {counted(shared, 'picture')} that '{located.split.name}' shares with val. "
        "This score leaves each to the members that never saw it, but `predict` and packs use "
        "them all, and will score too high on this split."
    )
