"""A store and its questions as a PyTorch data set, for a training loop of one's own."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.splits import Located, Splits
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.memory import saved_rows
from pipeline.runs.manifest import Division
from pipeline.store.reader import FeatureStore
from pipeline.system.places import DEFAULT_STORE

Item = dict[str, Any]


class Dataset(torch.utils.data.Dataset):
    """Items have `features` (locations, channels), `question`, `answers`, `image` and `id`.

    `train` and `val` are those of `pipeline train`: where the data has no val, it is held out.
    """

    def __init__(
        self,
        features: str | os.PathLike[str] | FeatureStore = DEFAULT_STORE,
        data: Any = None,
        split: str | None = "train",
        columns: str | Mapping[str, str] | None = None,
        skip_missing: bool = False,
        answer_keys: str | None = None,
        splits: str | Mapping[str, Any] | None = None,
        answer_map: Any = None,
    ) -> None:
        self.store = features if isinstance(features, FeatureStore) else FeatureStore(features)
        with saved_rows(data, columns, pictures=False) as rows:
            folders = self.store.folders()
            found = find_data(rows.data, folders, columns, answer_keys, None, splits, answer_map)
            if split in ("train", "val"):
                division = Division(skip_missing=skip_missing)
                located = Splits(found, self.store, ["train"], division).read(split)
            else:
                located = Located.find(found.choose(split), self.store, skip_missing)
        self._table = located.table.select(["id", "image", "question", "answers"]).combine_chunks()
        self._images = located.images

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Item:
        row = range(len(self))[index]
        name = self._images.names[self._images.of_question[row]]
        (item,) = self._table.slice(row, 1).to_pylist()
        return item | {"features": self.store.read([name])[0]}

    @staticmethod
    def collate(items: Sequence[Item]) -> Item:
        """For a DataLoader, where images differ in their boxes or questions in their answers."""
        batch: Item = {key: [item[key] for item in items] for key in items[0]}
        counts = torch.tensor([len(features) for features in batch["features"]])
        batch["features"] = pad_sequence(batch["features"], batch_first=True)
        return batch | {"mask": torch.arange(int(counts.max())) < counts[:, None]}
