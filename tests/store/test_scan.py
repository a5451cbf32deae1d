from pipeline import extract
from pipeline.data.pictures import Folders
from pipeline.store import scan
from pipeline.system.hashes import content_key
from tests.extraction.test_api import SMALL
from tests.support.project import picture, write_pictures


def test_a_picture_is_hashed_again_for_its_store_only_if_it_has_changed(monkeypatch):
    write_pictures("images", 3)
    hashed, folders = [], Folders(["images"])
    monkeypatch.setattr(scan, "content_key", lambda c: hashed.append(c) or content_key(c))
    folders.identify({})
    picture(9).save("images/0.png")
    assert extract(folders.listing(), **SMALL)["extracted"] == 3
    assert len(hashed) == 4
