"""A run's splits: the data's own, matched with a store, and those that training holds out."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs
from numpy.typing import NDArray

from pipeline.data.images import Images
from pipeline.data.pictures import Pictures
from pipeline.data.provenance import column_hashes, fingerprints
from pipeline.errors import MissingPicturesError, PipelineError, examples
from pipeline.questions import holdout
from pipeline.questions.dataset import UNSPLIT, DataSet
from pipeline.questions.matching import CONTENT
from pipeline.questions.splits import split_name
from pipeline.questions.table import Split, distinct, flat_answers
from pipeline.runs.manifest import Division
from pipeline.system.console import doing, say
from pipeline.system.shell import quoted

FOLD, HELD_OUT = "fold", "inner"


@dataclass(frozen=True)
class Located:
    """Questions with their stored pictures."""

    split: Split
    images: Images
    skipped: int = 0  # questions left out because their pictures are missing

    @classmethod
    @doing("Finding each question's picture")
    def find(cls, split: Split, store: Pictures, skip_missing: bool = False) -> Located:
        """Unless told to, stop if any image is missing: leaving it out changes every score."""
        cells, cell_of = distinct(split.table["image"])
        homes, home_of = distinct(pa.chunked_array([split.homes or [""]]))
        # Batches in different folders may use one name for different pictures.
        pairs = home_of[split.table["file"].to_numpy()].astype(int) * len(cells) + cell_of
        pairs, reference_of = np.unique(pairs, return_inverse=True)
        references, ready = [cells[pair % len(cells)] for pair in pairs.tolist()], set(store.images)
        matched = [
            store.matcher.match(reference, split.name, [homes[pair // len(cells)], *homes])
            for reference, pair in zip(references, pairs.tolist(), strict=True)
        ]
        missing = [at for at, name in enumerate(matched) if name not in ready]
        lacking = np.isin(reference_of, missing)
        if missing:
            problem = (
                f"{int(lacking.sum()):,} of {len(split):,} questions ask about {len(missing):,} "
                f"images that are missing from {store.path}: "
                f"{examples([references[at] for at in missing])}."
            )
            if any(matched[at] for at in missing) and (store.damaged or not skip_missing):
                raise PipelineError(f"{problem} {store.why_lacking()}")
            if not skip_missing or lacking.all():
                raise MissingPicturesError(
                    f"{problem} It has {len(ready):,} images ({examples(store.images, 2)}).",
                    _extracting(store, references[missing[0]]),
                    not lacking.all(),
                )
            say(f"Left out of '{split.name}': {problem}")
            split = split.filter(~lacking)
        names = [name if name is not None and name in ready else "" for name in matched]
        store.check_current(filter(None, names))
        keys = [store.index[name].key if name else "" for name in names]
        return cls(split, Images.of(names, keys, reference_of[~lacking]), int(lacking.sum()))

    @classmethod
    def joined(cls, parts: Sequence[Located]) -> Located:
        if len(parts) == 1:
            return parts[0]
        tables, owners, offset = [], [], 0
        for part in parts:
            split, images = part.split, part.images
            ids = pc.binary_join_element_wise(split.name, split.table["id"], ":")  # kept distinct
            tables.append(split.table.set_column(0, "id", ids))
            owners.append(images.of_question + offset)
            offset += len(images.keys)
        names, keys = ([x for p in parts for x in getattr(p.images, k)] for k in ("names", "keys"))
        whole = replace(parts[0].split, table=pa.concat_tables(tables), omitted={})
        skipped = sum(part.skipped for part in parts)
        return cls(whole, Images.of(names, keys, np.concatenate(owners)), skipped)

    @property
    def table(self) -> pa.Table:
        return self.split.table

    def take(self, rows: NDArray, name: str | None = None) -> Located:
        split = replace(self.split, name=name or self.split.name, table=self.table.take(rows))
        if split.name != self.split.name:  # what was omitted was never dealt into a new split
            split = replace(split, omitted={})
        return replace(self, split=split, images=self.images.take(rows))

    @doing("Sorting the questions")
    def in_own_order(self) -> Located:
        """Sorted by content, so that neither the rows' order nor their names can change a run."""
        answers, owner = flat_answers(self.table)
        given = np.bincount(owner, column_hashes(answers) % 2**32, len(self.table))
        picture = np.argsort(np.argsort(self.images.keys))[self.images.of_question]
        return self.take(np.lexsort((given, column_hashes(self.table["question"]), picture)))


def _extracting(store: Pictures, reference: str) -> str:
    into = quoted("--features", store.path)
    if reference.startswith(CONTENT):
        return (
            f"Add those that the rows hold with `pipeline extract --images FILE.parquet {into}`, "
            f"or in Python with `pipeline.extract(rows, {store.path!r})`"
        )
    return f"Add the others with `pipeline extract --images DIR {into}`, or mend the questions"


class Splits[Store: Pictures]:
    """Holding out is decided here, so that training and every later score agree on it."""

    def __init__(
        self, data: DataSet, store: Store, trained: Sequence[str], division: Division
    ) -> None:
        self.data, self.store, self._trained, self.division = data, store, trained, division
        # Members share this, so that only the one in hand has a copy of the questions.
        self._last_dealt: dict[tuple[int, int], tuple[Located, Located]] = {}

    def read(self, name: str) -> Located:
        """In the file's order."""
        name = split_name(name)
        made = name == "train" or self.is_held_out(name)
        if made and (self.data.has((self.trained_names or ["val"])[0]) and name in self._made):
            return self._made[name]
        if self.data.splits == [UNSPLIT] and name != UNSPLIT:
            raise PipelineError(
                f"{self.data.anchor} is the one table that the run was trained on, and has no "
                f"split '{name}'. Choose --split val for what was held out, or name other --data."
            )
        return self._find(name)

    def is_held_out(self, name: str) -> bool:
        """Whether such a split is cut from the training questions."""
        return name in (HELD_OUT, FOLD) or (name == "val" and not self._keeps_val)

    @property
    def dealt_keys(self) -> list[str]:
        """Of the pictures in the training questions and in all that is held out of them."""
        return [key for part in self._made.values() for key in part.images.keys]

    @property
    def trained_names(self) -> list[str]:
        """As the data has them. A val that it lacks is held out."""
        names = [name for name in self._trained if name != "val" or self.data.has(name)]
        return [UNSPLIT if n == "train" and self.data.splits == [UNSPLIT] else n for n in names]

    @property
    def pooled_names(self) -> list[str]:
        """Cross-validation deals val into the folds too."""
        names = self.trained_names
        return names + ["val"] * bool(
            self.division.folds and self._may_see_val and "val" not in names
        )

    def member(self, part: int, parts: int) -> Splits[Store]:
        """The same splits, for a model that holds out that part of `labelled` in place of val."""
        made = copy.copy(self)
        made.division = structs.replace(self.division, part=part, parts=parts)
        return made

    @property
    def training(self) -> Located:
        return self._dealt[0] if self.division.parts else self._train

    @property
    def validation(self) -> Located | None:
        """What the epoch is chosen on."""
        return self._dealt[1] if self.division.parts else self.val

    @property
    def learnt(self) -> Located:
        """What this model or any fellow member trains on. All have its words and answers."""
        return self.labelled if self.division.parts else self._train

    @cached_property
    def labelled(self) -> Located:
        """Train and val."""
        return self._ordered(Located.joined([*filter(None, (self._train, self.val))]))

    @property
    def _dealt(self) -> tuple[Located, Located]:
        whole, part, parts = self.labelled, self.division.part, self.division.parts
        if (part, parts) not in self._last_dealt:
            self._last_dealt.clear()
            held = holdout.folds(whole.images.each_key(), whole.table["group"], parts) == part - 1
            kept = whole.take(np.flatnonzero(~held))
            self._last_dealt[part, parts] = kept, whole.take(np.flatnonzero(held), HELD_OUT)
        return self._last_dealt[part, parts]

    @cached_property
    def _train(self) -> Located:
        whole = self._made["train"]
        if "val" in self._trained and "val" in self._made and not self.division.folds:
            whole = Located.joined([whole, self._made["val"]])
        return self._ordered(self._made.get(UNSPLIT, whole))

    @cached_property
    def val(self) -> Located | None:
        """The data's own, or what is held out in its place."""
        if "val" in self._trained and not self.division.folds:
            return None
        if self.chooses_on_val:
            return self._ordered(self._find("val"))
        held = self._made.get(HELD_OUT) or self._made.get("val")
        return held and self._ordered(held)

    def digest(self, with_val: bool = True) -> str:
        """Of the questions, answers and image contents; not of the files or the store's rows."""
        digest = hashlib.sha256()
        for part in filter(None, (self.training, self.validation if with_val else None)):
            answers, owner = flat_answers(part.table)
            asked = fingerprints(part.table["question"], part.images)
            for array in (asked, column_hashes(answers), np.bincount(owner)):
                digest.update(array.data)
        return digest.hexdigest()[:32]

    def _ordered(self, part: Located) -> Located:
        return part if self.division.by == "name" else part.in_own_order()

    def _find(self, name: str) -> Located:
        return Located.find(self.data.read(name), self.store, self.division.skip_missing)

    @cached_property
    def chooses_on_val(self) -> bool:
        """Not where val is really the test set, has no answers, or is dealt into the folds."""
        return not self.division.folds and self._may_see_val

    @property
    def _may_see_val(self) -> bool:
        held_back = self.data.held_back and self.division.by != "name"
        return self.data.has("val") and not held_back and self.data.read("val").answered

    @property
    def _keeps_val(self) -> bool:
        """Whether `val` means the data's own."""
        return self.data.has("val") and not (self.division.folds and self._may_see_val)

    @cached_property
    def _made(self) -> dict[str, Located]:
        """`train`, and whatever is held out of it. UNSPLIT is all that several splits train on."""
        division = self.division
        names = self.pooled_names
        parts = [self._find(name) for name in names or ["val"]]
        for part in parts:
            if not part.split.answered:
                raise PipelineError(
                    f"The split '{part.split.name}' of {self.data.anchor} has no answers to train "
                    "on. Name a table's column with --columns answer=NAME; VQA needs its "
                    "annotations file."
                )
        pool, made = Located.joined(parts), {}
        if division.folds:
            fold_of = holdout.folds(pool.images.each_key(), pool.table["group"], division.folds)
            made[FOLD] = pool.take(np.flatnonzero(fold_of == division.fold - 1), FOLD)
            pool = pool.take(np.flatnonzero(fold_of != division.fold - 1))
        elif self.data.has("val") and (
            self.chooses_on_val or "val" in names or division.by == "name"
        ):
            return {"train": parts[0], UNSPLIT: pool}
        if division.by == "name":
            held = holdout.held_by_name(pool.table)
        else:
            held = holdout.hold_out(pool.images.each_key(), pool.table["group"])
        if held.any():
            name = HELD_OUT if self._keeps_val else "val"
            made[name] = pool.take(np.flatnonzero(held), name)
        return made | {"train": pool.take(np.flatnonzero(~held), "train")}
