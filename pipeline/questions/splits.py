"""The names that people give to splits, in cells, file names and folder names."""

import re
from functools import lru_cache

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
