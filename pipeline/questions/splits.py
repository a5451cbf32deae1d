"""The names that people give to splits, in cells, file names and folder names."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pipeline.errors import PipelineError
from pipeline.questions.answers import answer_class

UNSPLIT = "all"  # a table that neither its name nor a column divides
SPELLINGS = {
    spelling: name
    for name, spellings in {
        "train": "train training",
        "val": "val valid validate validation dev devel development eval evaluation",
        "test": "test testing",
        "test-dev": "test-dev testdev",
        "trainval": "trainval train-val",
        "minival": "minival",
        "testmini": "testmini",
        "holdout": "holdout hold-out heldout held-out",
    }.items()
    for spelling in spellings.split()
}
# These have other meanings too, and yield to a plainer word: eval_test.csv is the test split.
LOOSE = ("dev", "devel", "development", "eval", "evaluation")
_WORDS = "|".join(sorted(SPELLINGS, key=len, reverse=True)).replace("-", "[-_]")
WORD = re.compile(rf"(?<![a-z])({_WORDS})(?:set|data)?(?:20\d\d)?(?![a-z])")


def split_name(text: str) -> str:
    """`Validation`, `val2014` and `val` are one split."""
    name = re.sub(r"(?<=[a-z])20\d\d$", "", text.strip().lower().replace("_", "-"))
    return SPELLINGS.get(re.sub(r"[- ]?set$", "", name), name)


def parse_splits(splits: str | Mapping[str, Any] | None) -> dict[str, str]:
    """From `train=A+B,test=C`, or a mapping: for each value of the split column, its split."""
    pairs = (
        [item.partition("=")[::2] for item in splits.split(",") if item.strip()]
        if isinstance(splits, str)
        else (splits or {}).items()
    )
    found: dict[str, str] = {}
    for name, given in pairs:
        listed = given if isinstance(given, list | tuple | set) else str(given).split("+")
        for value in map(answer_class, map(str, listed)):
            if not (value and name.strip()):
                raise PipelineError(
                    f"Cannot read '{name}' in --splits. Say which values of the split column make "
                    "each split, as in --splits train=A+B,test=C."
                )
            if found.setdefault(value, split_name(name)) != split_name(name):
                raise PipelineError(f"--splits puts '{value}' into two splits. Choose one.")
    return found


def split_word(name: str) -> tuple[str, str]:
    """The word for a split in a name, or ""; and the name with a star in the word's place."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not (marks := list(WORD.finditer(name))):
        return "", name
    mark = ([mark for mark in marks if mark[1] not in LOOSE] or marks)[-1]
    return mark[1], f"{name[: mark.start()]}*{name[mark.end() :]}"


@lru_cache(4096)
def split_in(name: str) -> str:
    """The split that a name such as `val_images` speaks of, or ""."""
    return split_name(split_word(name)[0])


def are_other_splits(first: str, second: str) -> bool:
    """Whether two names differ in their split and in nothing else."""
    return split_in(first) != split_in(second) and split_word(first)[1] == split_word(second)[1]
