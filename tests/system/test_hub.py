"""Checkpoints on the Hub, and its refusals, from a mock on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from pipeline import FeatureStore, PipelineError
from pipeline.encoders.checkpoint import Checkpoint
from pipeline.extraction.cost import cost_of
from tests.pretrained.support import change
from tests.support import checkpoints
from tests.support.project import ok, refused, write_pictures

OLD, NEW = "a" * 40, "b" * 40
REFUSALS = {
    "gated": (401, "GatedRepo", "Accept its terms"),
    "absent": (404, "RepoNotFound", "no such repository"),
    "untagged": (404, "RevisionNotFound", "no such revision"),
    "forbidden": (403, "", "HF_TOKEN"),
    "empty": (404, "EntryNotFound", "has no config.json"),
}


class Hub(BaseHTTPRequestHandler):
    """owner/model's commits are the folders in hub/."""

    def do_HEAD(self):
        _, _, repository, _, revision, name = self.path.split("/", 5)
        commit = self.server.main if revision == "main" else revision
        file = self.server.folder / commit / name
        status, code = (200, "") if file.is_file() else (404, "")  # as a mirror, with no code
        status, code, *_ = REFUSALS.get(repository, (self.server.failing or status, code))
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": len(body)}
        for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, tiny, monkeypatch):
    write_pictures("images", 2)
    shutil.copytree(tiny["dinov2"], Path("hub", OLD))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.main, server.failing, server.fetched = tmp_path / "hub", OLD, 0, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def extract(store, weights="owner/model"):
    return ("extract", "--images", "images", "--weights", weights, "--features", store)


def identity(store, *weights):
    ok(*extract(store, *weights))
    return FeatureStore(store).identity


@pytest.mark.parametrize("name", REFUSALS)
def test_each_refusal_names_its_own_cause(hub, name):
    message = refused(*extract("a.zarr", f"owner/{name}"))
    assert REFUSALS[name][2] in message and "network" not in message


def test_a_new_store_gets_the_hubs_newest_and_an_old_one_keeps_its_own(hub):
    old = identity("old.zarr")
    checkpoints.make_dinov2(Path("hub", NEW), seed=1)
    hub.main = NEW
    new = identity("new.zarr")
    assert (old.weights_revision, new.weights_revision) == (OLD, NEW)
    assert old.weights != new.weights
    assert identity("pinned.zarr", f"owner/model@{OLD}").weights == old.weights
    Path("old.zarr/backbone.safetensors").unlink()
    assert identity("old.zarr") == old and ok("verify", "--features", "old.zarr")["ok"]


@pytest.mark.parametrize("make", [checkpoints.make_siglip, checkpoints.make_open_clip])
def test_without_the_hub_the_cache_serves(hub, make):
    shutil.rmtree(Path("hub", OLD))
    make(Path("hub", OLD))
    online, hub.failing = identity("a.zarr"), 503
    assert identity("b.zarr") == online


def test_what_the_hubs_own_client_downloaded_serves_offline(hub):
    """It records which files there are, and not which are absent."""
    identity("a.zarr")
    listed = {name: {"size": 1, "blob_id": OLD} for name in ("config.json", "unfetched.json")}
    (trees := Path("cache/models--owner--model/trees")).mkdir()
    (trees / f"{OLD}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    hub.failing, checkpoint = 503, Checkpoint("owner/model")
    assert checkpoint.has("config.json") and not checkpoint.has("modules.json")
    with pytest.raises(PipelineError, match="Cannot download unfetched"):
        checkpoint.has("unfetched.json")


def test_a_timeout_that_stands_for_never_still_connects(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert Checkpoint("owner/model").json("config.json")["model_type"] == "dinov2"


def test_a_lost_connection_does_not_pass_for_a_missing_file(hub):
    identity("a.zarr")
    next(Path("cache").glob("*/snapshots/*/preprocessor_config.json")).unlink()
    hub.failing = 503
    assert "Cannot download preprocessor_config.json" in refused(*extract("b.zarr"))


def test_the_cost_is_known_before_the_download(hub):
    small = cost_of("a.zarr", weights="owner/model")
    assert small.download == Path("hub", OLD, "model.safetensors").stat().st_size
    change(
        Path(shutil.copytree(Path("hub", OLD), Path("hub", NEW)), "config.json"),
        num_hidden_layers=20,
    )
    assert 8 < cost_of("a.zarr", weights=f"owner/model@{NEW}").picture / small.picture < 10
    assert "model.safetensors" not in hub.fetched
    identity("a.zarr")
    kept = cost_of("a.zarr", weights="owner/model")
    assert kept == small._replace(download=0, spec=kept.spec)
    assert cost_of("b.zarr", weights="owner/model").download == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: change(f / "config.json", model_type="own"), "never run"),
        (lambda f: change(f / "config.json", model_type="bert"), "no map"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "hf download owner/"),
    ],
)
def test_a_refusal_comes_before_the_download(hub, spoil, message):
    spoil(Path("hub", OLD))
    assert message in refused(*extract("a.zarr"))
    assert hub.fetched == ["config.json"]
