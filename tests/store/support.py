"""Small stores of made-up features, with no pictures or network behind them."""

import torch

from pipeline.encoders.spec import Import
from pipeline.store.catalogue import Entry
from pipeline.store.coding import encode
from pipeline.store.folder import open_folder
from pipeline.store.layout import FORMAT, Layout
from pipeline.store.writer import writing

GRID = Import(8, 4, (2, 2), "uint8")
NAMES = [f"{number}.png" for number in range(12)]


def write_store(address, names=NAMES, identity=GRID):
    """Four images a shard. Returns what reading all their rows must give."""
    shape = (len(names), identity.locations, identity.channels)
    coded = encode(torch.randn(shape, generator=torch.Generator().manual_seed(0)), identity.storage)
    with writing(open_folder(address), Layout(FORMAT, identity, 4, None)) as writer:
        writer.add(names, coded)
        writer.name({name: Entry(name, "", "") for name in names})
    return coded.decode()


class Rows(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return self.store.read(NAMES * 3)  # enough rows for the reader's threads


def read_by_workers(store, method):
    loader = torch.utils.data.DataLoader(
        Rows(store), None, num_workers=1, multiprocessing_context=method, timeout=120
    )
    return [rows[: len(NAMES)] for rows in loader]
