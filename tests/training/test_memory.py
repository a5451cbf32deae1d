import gc

import pytest

from pipeline import Model
from pipeline.data.examples import Examples
from pipeline.system.memo import Memo
from pipeline.training.loop import Trainer
from tests.support.kinds import train_kind
from tests.support.project import write_project


@pytest.mark.parametrize("kind", ["relation", "attention-gamma", "fit-best"])
def test_trainers_and_their_models_are_freed_without_the_collector(tmp_path, tiny, kind):
    large = Trainer | Model | Examples | Memo

    def alive():
        return {id(one): one for one in gc.get_objects() if issubclass(type(one), large)}

    write_project(tmp_path, 12)
    before = alive()
    gc.disable()
    try:
        train_kind(kind, tiny)
        left = {type(one) for key, one in alive().items() if key not in before}
    finally:
        gc.enable()
    assert not left
