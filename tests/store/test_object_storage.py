"""Against a real S3 server, SeaweedFS, started here on loopback. Skipped without `weed`."""

import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
import torch
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from pipeline import FeatureStore, PipelineError
from pipeline.store import layout, s3
from pipeline.store.writer import StoreWriter
from pipeline.training.loop import Trainer
from tests.support.project import TINY, invoke, ok, refused

WEED = shutil.which("weed") or shutil.which(
    "weed", path=Path(__file__).parents[2] / ".venv/tools/bin"
)
EXTRACT = ("extract", "--images", "images", *TINY, "--features")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder):
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.folder, self.ports = folder, {name: free_port() for name in names}
        self.log = (folder / "server.log").open("a")
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}/",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", "-s3"]
        flags += [
            "-master.volumeSizeLimitMB=256",
            "-volume.max=0",
            "-master.electionTimeout=500ms",
            "-master.heartbeatInterval=100ms",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]
        flags += [f"-{name}={port}" for name, port in self.ports.items()]
        self.process = subprocess.Popen(
            [WEED, "server", *flags],
            env=os.environ | self.environment,
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            stderr=self.log,
        )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """Return at once, with the server still down."""
        self.stop()
        self.starting = threading.Timer(1, self.start)
        self.starting.start()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if WEED is None:
        pytest.skip("needs SeaweedFS")
    server = Server(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start()
        try:
            client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
            for _ in range(300):
                with suppress(BotoCoreError, ClientError):
                    client.create_bucket(Bucket="features")
                    break
                time.sleep(0.2)
            yield server
        finally:
            server.stop()


def restarting_at(call, function, server):
    calls = []

    def wrapped(*arguments):
        calls.append(None)
        if len(calls) == call:
            server.restart()
        return function(*arguments)

    return wrapped


def test_every_stage_with_the_server_restarted_in_mid_run(server, project, monkeypatch):
    address = "s3://features/a b/c.zarr"
    monkeypatch.setattr(layout, "MAX_SHARD_ROWS", 10)
    monkeypatch.setattr(StoreWriter, "record", restarting_at(2, StoreWriter.record, server))
    monkeypatch.setattr(Trainer, "_update", restarting_at(2, Trainer._update, server))
    assert ok(*EXTRACT, address)["extracted"] == 24
    local, remote = FeatureStore("features.zarr"), FeatureStore(address)
    assert torch.equal(remote.read(local.images), local.read(local.images))
    history = ok("train", "--features", address, "--epochs", 2)["epochs"]
    assert ok("eval")["overall"] == max(epoch["val_accuracy"] for epoch in history)
    assert ok("verify", "--features", address)["shards"] == 3

    content = remote.folder.read("features/c.1.0.0")
    remote.folder.write(
        "features/c.1.0.0", content[:100] + bytes([content[100] ^ 1]) + content[101:]
    )
    with pytest.raises(PipelineError, match=r"c\.1\.0\.0"):
        remote.read(local.images)
    assert "c.1.0.0" in invoke("verify", "--features", address).stdout
    assert ok(*EXTRACT, address)["extracted"] == 10


def test_the_lease_refuses_a_second_writer_expires_and_fences(server, project, monkeypatch):
    monkeypatch.setattr(s3, "RENEW_SECONDS", 0.2)
    address = "s3://features/leased"
    with s3.S3Folder(address).locked():
        assert "Another command" in refused(*EXTRACT, address)
    frozen = s3.S3Folder(address)
    frozen._acquire()  # and never renews, as if killed
    monkeypatch.setattr(s3, "LEASE_SECONDS", 1)
    assert ok(*EXTRACT, address)["extracted"] == 24
    with pytest.raises(PipelineError, match="Another command"):
        frozen.write("index.parquet", b"late")
    assert "bucket" in refused("verify", "--features", "s3://no-such-bucket/x")
