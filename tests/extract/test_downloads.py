import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from extract import downloads
from tests.support.project import invoke, ok, refused


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path)
        asked = self.headers.get("Range") if self.server.ranges else None
        start = int(asked[6:-1]) if asked else 0
        self.send_response(404 if content is None else 206 if asked else 200)
        self.send_header("Content-Length", str(len(content or "") - start))
        self.end_headers()
        return content[start:] if content else b""

    def do_GET(self):
        body = self.do_HEAD()[: self.server.most]
        self.server.sent += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    photos = zipped({"val2014/a.jpg": "x" * 5000})
    server.files = {
        "/v2_Questions_Val_mscoco.zip": zipped({"q.json": "{}"}),
        "/v2_Annotations_Val_mscoco.zip": zipped({"a.json": "{}"}),
        "/val2014.zip": photos,
    }
    server.ranges, server.most, server.sent = True, None, 0
    server.command = (
        "download",
        "vqa2",
        "--split",
        "val",
        "--mirror",
        f"http://127.0.0.1:{server.server_port}",
    )
    monkeypatch.setitem(downloads.IMAGES, "val", ("val2014", hashlib.sha256(photos).hexdigest()))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()


def test_a_connection_that_keeps_dropping_sends_no_byte_twice(mirror):
    mirror.most = 1000
    assert invoke(*mirror.command).stderr.startswith("Downloading 5.3")
    assert Path("coco/val2014/a.jpg").read_text() == "x" * 5000
    assert mirror.sent == sum(map(len, mirror.files.values()))
    assert ok(*mirror.command)["skipped"] == 3
    Path("vqa/q.json").unlink()
    assert ok(*mirror.command)["downloaded"] == ["v2_Questions_Val_mscoco.zip"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_stopped_download_continues(mirror, ranges):
    Path(".downloads").mkdir()
    Path(".downloads/val2014.zip").write_bytes(mirror.files["/val2014.zip"][:3000])
    mirror.ranges = ranges
    ok(*mirror.command)
    assert mirror.sent == sum(map(len, mirror.files.values())) - 3000 * ranges


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("/val2014.zip", zipped({"val2014/a.jpg": "other"}), "checksum"),
        ("/v2_Questions_Val_mscoco.zip", zipped({"../escaped": "x"}), "outside"),
        ("/v2_Questions_Val_mscoco.zip", b"<html>", "damaged"),
        ("/v2_Questions_Val_mscoco.zip", None, "404"),
    ],
    ids=["checksum", "escape", "not a zip", "missing"],
)
def test_a_bad_archive_is_refused(mirror, name, content, message):
    mirror.files[name] = content
    assert message in refused(*mirror.command)
    assert not Path("escaped").exists()
    assert not Path("coco").exists()


def test_a_users_file_is_not_replaced(mirror):
    Path("vqa").mkdir()
    Path("vqa/q.json").write_text("my own edits")
    assert "differs" in refused(*mirror.command)
