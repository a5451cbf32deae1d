import hashlib
import http.client
import io
import ssl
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
    server.files = {"/val2014.zip": photos}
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
    monkeypatch.setattr(downloads, "PAUSE_SECONDS", 0)

    def publish(name, content):
        server.files[f"/{name}_mscoco.zip"] = content
        monkeypatch.setitem(downloads.QUESTIONS, name, hashlib.sha256(content or b"").hexdigest())

    server.publish = publish
    publish("v2_Questions_Val", zipped({"q.json": "{}"}))
    publish("v2_Annotations_Val", zipped({"a.json": "{}"}))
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


@pytest.mark.parametrize("name", ["/val2014.zip", "/v2_Annotations_Val_mscoco.zip"])
def test_an_archive_other_than_the_published_one_is_refused(mirror, name):
    mirror.files[name] = zipped({"other": "content"})
    assert "checksum" in refused(*mirror.command)
    assert not list(Path().glob("*/other"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(zipped({"../escaped": "x"}), "outside"), (b"<html>", "damaged"), (None, "404")],
    ids=["escape", "not a zip", "missing"],
)
def test_a_bad_archive_is_refused(mirror, content, message):
    mirror.publish("v2_Questions_Val", content)
    assert message in refused(*mirror.command)
    assert not Path("escaped").exists()
    assert not Path("coco").exists()


@pytest.mark.parametrize("call", ["begin", "read1"])
def test_a_tls_error_is_ridden_out(mirror, monkeypatch, call):
    real, calls = getattr(http.client.HTTPResponse, call), []

    def failing_now_and_then(*arguments):
        calls.append(None)
        if len(calls) % 3 == 1:
            raise ssl.SSLError("DECRYPTION_FAILED_OR_BAD_RECORD_MAC")
        return real(*arguments)

    monkeypatch.setattr(downloads, "BLOCK", 1000)
    monkeypatch.setattr(http.client.HTTPResponse, call, failing_now_and_then)
    ok(*mirror.command)
    assert Path("coco/val2014/a.jpg").read_text() == "x" * 5000


@pytest.mark.parametrize("order", [("vqa1", "vqa2"), ("vqa2", "vqa1")])
def test_both_versions_lie_side_by_side(mirror, order):
    prefixes = {"vqa1": "", "vqa2": "v2_"}
    for prefix in prefixes.values():
        for part in ("Questions", "Annotations"):
            mirror.publish(f"{prefix}{part}_Val", zipped({f"{prefix}mscoco_{part}.json": "{}"}))
    for fetched in ((3, 2), (0, 0)):
        results = [ok("download", dataset, *mirror.command[2:]) for dataset in order]
        assert tuple(len(result["downloaded"]) for result in results) == fetched
        assert [result["data"] for result in results] == ["vqa", order[1]]
    for dataset, folder in zip(order, ("vqa", order[1]), strict=True):
        assert {file.name.split("mscoco")[0] for file in Path(folder).iterdir()} == {
            prefixes[dataset]
        }


def test_a_users_file_is_not_replaced(mirror):
    Path("vqa").mkdir()
    Path("vqa/q.json").write_text("my own edits")
    assert "differs" in refused(*mirror.command)
