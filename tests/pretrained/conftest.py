import pytest

from tests.support.checkpoints import MAKERS, make_sentence_encoder


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A checkpoint of each family. Copy one before changing it."""
    makers = MAKERS | {"bert": make_sentence_encoder}
    return {name: make(tmp_path_factory.mktemp(name)) for name, make in makers.items()}
