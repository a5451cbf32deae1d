"""The Hub's refusals, from a mock on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pipeline.system.hub import is_cached

# For each repository: its answer to a request for a file, the files that it lists, and our advice.
REPOSITORIES = {
    "gated": (401, "GatedRepo", [], "Accept its terms"),
    "absent": (404, "RepoNotFound", [], "no such repository"),
    "forbidden": (403, "", [], "HF_TOKEN"),
    "sharded": (404, "EntryNotFound", ["model.safetensors.index.json"], "several files"),
    "pickled": (404, "EntryNotFound", ["pytorch_model.bin"], "only pytorch_model.bin"),
    "renamed": (404, "EntryNotFound", ["resnet.safetensors"], "in resnet.safetensors"),
    "empty": (404, "EntryNotFound", [], "no such file"),
}
# The client reads its address once, when it is imported.
SCRIPT = """
import json, os, sys
from huggingface_hub.utils import logging
from pipeline.errors import PipelineError
from pipeline.system.hub import fetch
before, messages = (dict(os.environ), logging.get_verbosity()), {}
for name in sys.argv[1:]:
    try:
        fetch(f"owner/{name}", "model.safetensors", "give a file")
    except PipelineError as error:
        messages[name] = str(error)
assert before == (dict(os.environ), logging.get_verbosity())
print(json.dumps(messages))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code, files, _ = REPOSITORIES[self.path.split("owner/")[1].split("/")[0]]
        listing = "/tree/" in self.path
        entries = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        body = json.dumps(entries).encode() if listing else b""
        self.send_response(200 if listing else status)
        self.send_header("X-Error-Code", "" if listing else code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "no_proxy": "127.0.0.1",
        }
        try:
            command = [sys.executable, "-c", SCRIPT, *REPOSITORIES]
            return json.loads(subprocess.check_output(command, env=environment, timeout=120))
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", REPOSITORIES)
def test_each_refusal_names_its_own_cause(messages, name):
    assert REPOSITORIES[name][3] in messages[name]
    assert "network" not in messages[name]


def test_a_checkpoint_is_cached_once_its_settings_and_weights_are(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--owner--model"
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    assert not is_cached("owner/model")
    (folder / "snapshots/abc/model.safetensors").touch()
    assert is_cached("owner/model")
    assert not is_cached("/not/a/name")
