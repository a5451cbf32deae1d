import pytest

from tests.support import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny random checkpoints, by family."""
    folder = tmp_path_factory.mktemp("checkpoints")
    made = {name: folder / name for name in ("siglip", "blip", "dinov2", "sentence_encoder")}
    for name, path in made.items():
        getattr(checkpoints, f"make_{name}")(path)
    return made
