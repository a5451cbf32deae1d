"""Settings and failures that a real server cannot be made to show. Nothing leaves loopback."""

import hashlib
import json
import os
import pickle
import shutil
import ssl
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.httpsession import URLLib3Session

from pipeline import FeatureStore, PipelineError
from pipeline.store import s3, s3_client, shards
from tests.store.mock_s3 import MockS3
from tests.store.support import NAMES, read_by_workers, write_store
from tests.support.project import invoke, refused

ADDRESS = "s3://bucket/store"


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The mock, as the only server there is: requests for other hosts are noted, and go to it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    send = URLLib3Session.send

    def diverted(session, request):
        url = urlsplit(request.url)
        mock.hosts.add(url.hostname)
        if url.path == "/federation/credentials":
            keys = {"accessKeyId": "from-sso", "secretAccessKey": "x", "sessionToken": "x"}
            body = json.dumps({"roleCredentials": keys | {"expiration": 4 * 10**12}}).encode()
            return AWSResponse(request.url, 200, {}, SimpleNamespace(stream=lambda: [body]))
        if url.hostname != "127.0.0.1":
            parts = (request.headers, request.body, request.stream_output)
            request = AWSPreparedRequest(
                request.method, f"{mock.url}{url.path}?{url.query}", *parts
            )
        return send(session, request)

    with MockS3() as mock:
        mock.hosts = set()
        monkeypatch.setattr(URLLib3Session, "send", diverted)
        for name, value in {
            "AWS_ENDPOINT_URL": mock.url,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HOME": str(tmp_path),
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, value)
        yield mock


def round_trip(address=ADDRESS):
    written = write_store(address)
    store = FeatureStore(address)
    for _ in range(2):  # the second time, with kept signatures
        assert torch.equal(store.read(NAMES), written)
    return store, written


def scopes(server):
    """The key and the region that each request was signed for."""
    texts = (request.headers["Authorization"] or unquote(request.query) for request in server.log)
    signed = (text.split("Credential=")[1] for text in texts)
    return {tuple(credential.split("/")[0:3:2]) for credential in signed}


def test_odd_but_valid_names_and_only_aws_region(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{server.url}/")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    round_trip("s3://my_bucket/old/../my photos/")
    assert "my photos/zarr.json" in server.objects
    assert scopes(server) == {("tester", "eu-north-1")}


@pytest.mark.parametrize(
    "host", ["b.vpce-1a2b.s3.us-east-1.vpce.amazonaws.com", "s3.us-gov-west-1.amazonaws.com"]
)
def test_a_private_amazon_endpoint_gets_every_request(server, monkeypatch, host):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{host}")
    round_trip()
    assert server.hosts == {host}


def test_an_sso_profile_signs_every_request(server, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "work")
    start = "https://example.invalid/start"
    Path(".aws/sso/cache").mkdir(parents=True)
    Path(".aws/config").write_text(
        f"[profile work]\nsso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\n"
        "sso_role_name=reader\nregion=eu-west-1\n"
    )
    for kind in ("credentials.SSOProvider", "tokens.SSOTokenProvider"):  # fixed at import
        monkeypatch.setattr(f"botocore.{kind}._SSO_TOKEN_CACHE_DIR", ".aws/sso/cache")
    with pytest.raises(PipelineError, match="aws sso login"):
        FeatureStore(ADDRESS)
    token = {"accessToken": "x", "expiresAt": "2099-01-01T00:00:00Z"}
    name = hashlib.sha1(start.encode()).hexdigest()
    Path(f".aws/sso/cache/{name}.json").write_text(json.dumps(token))
    round_trip()
    assert scopes(server) == {("from-sso", "eu-west-1")}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_certificate_authority(server, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key"
    )
    command += " -out cert -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    monkeypatch.setattr(s3_client, "FIRST_CONTACT_SECONDS", 0)
    with MockS3(tls) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url)
        assert "AWS_CA_BUNDLE" in refused("verify", "--features", ADDRESS)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(Path("cert").absolute()))
        round_trip()
        assert "X-Amz-Signature" in secure.log[-1].query  # the quick way trusts it too


def test_a_refused_read_shows_its_cause_and_is_not_called_damage(server):
    store, written = round_trip()
    for fault, advice in (((400, "ExpiredToken"), "Renew"), ((403, "AccessDenied"), "may list")):
        server.fault = lambda request, fault=fault: "/c." in request.key and fault
        with pytest.raises(PipelineError, match=f"{fault[1]}.*{advice}") as refusal:
            store.read(NAMES)
        checked = invoke("verify", "--features", ADDRESS).output
        assert fault[1] in checked
        assert "damaged" not in (str(refusal.value) + checked).lower()
    server.fault = lambda request: None
    assert torch.equal(store.read(NAMES), written)


def test_what_s3_says_to_retry_is_retried(server):
    faults = [(400, "RequestTimeout"), (409, "ConditionalRequestConflict"), (503, "SlowDown")]
    seen = set()

    def once(request):
        kind = (request.method, request.key.split("/")[1:2] == ["features"], request.key[-4:])
        if kind not in seen and request.key:
            seen.add(kind)
            return faults[len(seen) % 3]
        return None

    server.fault = once
    round_trip()
    assert {("PUT", False, "lock"), ("PUT", True, ".0.0"), ("GET", True, ".0.0")} <= seen


@pytest.mark.parametrize(("kept", "requests"), [(0, 6), (1 << 20, 3)])
def test_an_index_is_fetched_once_and_neighbours_together(server, monkeypatch, kept, requests):
    monkeypatch.setattr(shards, "KEPT_BYTES", kept)
    store, _ = round_trip()
    server.log.clear()
    store.read(NAMES[:6] + NAMES[-1:])
    assert len(server.log) == requests
    assert all("X-Amz-Signature" in request.query for request in server.log)


def test_the_lock_is_written_by_the_clock_and_not_for_each_file(server, monkeypatch):
    monkeypatch.setattr(s3, "RENEW_SECONDS", 0.3)
    server.fault = lambda request: time.sleep(0.1 if "/c." in request.key else 0)
    write_store(ADDRESS, [str(number) for number in range(48)])
    times = [r.time for r in server.log if (r.method, r.key) == ("PUT", "store/.lock")]
    assert len(times) > 1
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.1
    assert "store/.lock" not in server.objects


def test_a_hung_request_is_given_up_within_the_lease_and_then_fenced(server, monkeypatch):
    attempt = s3_client.CONNECT_SECONDS + s3_client.ANSWER_SECONDS
    assert 2 * s3.RENEW_SECONDS + attempt < s3.LEASE_SECONDS
    monkeypatch.setattr(s3_client, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(s3, "RENEW_SECONDS", 0.1)

    def hanging_while_another_takes_over(request):
        if request.key == "store/late":
            server.objects["store/.lock"] = b"another writer", time.time()
            time.sleep(3)
            return 500, "InternalError"
        return None

    folder, server.fault = s3.S3Folder(ADDRESS), hanging_while_another_takes_over
    with folder.locked(), pytest.raises(PipelineError, match="Another command"):
        folder.write("late", b"")
    first, *others = [request for request in server.log if request.key == "store/late"]
    assert not others
    assert time.time() - first.time < 3
    assert server.objects["store/.lock"][0] == b"another writer"


def test_a_shard_cut_after_opening_is_damage(server):
    write_store(ADDRESS)
    store = FeatureStore(ADDRESS)
    server.objects["store/features/c.1.0.0"] = b"short", 0
    with pytest.raises(PipelineError, match=r"damaged.*c\.1\.0\.0"):
        store.read(NAMES)


def test_forked_and_pickled_readers_connect_for_themselves(server):
    store, written = round_trip()
    assert torch.equal(read_by_workers(store, "fork")[1], written)
    assert torch.equal(pickle.loads(pickle.dumps(store)).read(NAMES), written)
    assert torch.equal(store.read(NAMES), written)
