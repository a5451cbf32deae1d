import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from eval.serve import guard, model_worker
from pipeline.inference.predictor import TrainedRun
from tests.support.project import COLORS, COMMAND, ok, picture, refused
from tests.support.server import reply_to, request, send, serving

COLOR = "What color is it?"


@pytest.fixture
def port(small):
    with serving("runs/default") as number:
        yield number


def test_the_command_answers_as_ask_does_and_stops(small):
    command = [*COMMAND, "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            port = int(url.removeprefix("http://127.0.0.1:")[:-1])
            assert send(port, "/api/health")[1]["status"] == "ok"
            status, reply = send(port, image=Path("images/1.png"), question=COLOR)
            assert "--port" in refused("serve", "--port", port)
        finally:
            process.terminate()
    assert (status, process.returncode) == (200, 143)
    expected = ok("ask", "images/1.png", COLOR)
    expected["answers"] = [pytest.approx(answer, abs=1e-5) for answer in expected["answers"]]
    assert reply == expected | {"confidence": pytest.approx(expected["confidence"], abs=1e-5)}


def test_twenty_clients_get_their_own_answers_and_each_picture_is_encoded_once(port, monkeypatch):
    encode, seen = TrainedRun.encode, []
    monkeypatch.setattr(TrainedRun, "encode", lambda run, jobs: seen.append(1) or encode(run, jobs))
    with ThreadPoolExecutor(20) as clients:
        pictures = (Path(f"images/{n % 6}.png") for n in range(60))
        replies = clients.map(lambda image: send(port, image=image, question=COLOR), pictures)
        assert [reply["prediction"] for _, reply in replies] == list(COLORS) * 20
    assert len(seen) == 6


def test_a_picture_is_asked_about_by_its_key_until_it_is_forgotten(port, monkeypatch):
    monkeypatch.setattr(model_worker, "REMEMBERED_PICTURES", 1)
    key = send(port, "/api/pictures", image=Path("images/1.png"))[1]["picture"]
    reply = send(port, picture=key, question=COLOR, choices="red,green", min_confidence=1, top=1)[1]
    assert (reply["prediction"], [one["answer"] for one in reply["answers"]]) == (None, ["green"])
    send(port, "/api/pictures", image=Path("images/2.png"))
    assert send(port, picture=key, question=COLOR)[0] == 410


def test_bad_requests_are_told_why(port, monkeypatch):
    good = {"image": Path("images/1.png"), "question": COLOR}
    for change, cause in (
        ({"image": "images/1.png"}, "picture itself"),
        ({"image": Path("val.csv")}, "cannot be decoded"),
        ({"question": " "}, "empty"),
        ({"question": "x" * 2000}, "limit"),
        ({"question": "x" * 70_000}, "size"),
        ({"top": "many"}, "`top`"),
        ({"min_confidence": "nan"}, "`min_confidence`"),
        ({"choices": '["red", "\\ud83d"]'}, "half a character"),
        ({"choices": "red or green"}, "only choice"),
        ({"question": [COLOR, "Is it red?"]}, "sent 2 times"),
        ({"choices": ",".join(map(str, range(300)))}, "at most"),
    ):
        status, reply = send(port, **good | change)
        assert (status, cause in reply["error"]) == (400, True), reply
    assert send(port, picture="images/1.png", question=COLOR)[0] == 410
    assert send(port, "/../val.csv")[0] == 404
    assert send(port, body=b"no form")[0] == 400
    assert send(port, headers={"Content-Type": "application/json"}, body=b"{}")[0] == 400
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 1000)
    assert send(port, **good)[0] == 413
    endless = b'--cut\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(endless) + 2000, endless + bytes(2000))
    assert send(port, headers={"Transfer-Encoding": "chunked"}, body=chunks)[0] == 413


def test_other_sites_are_refused(port):
    for headers, status in (
        ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, 200),
        ({"Host": f"[::1]:{port}"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "site.example@localhost"}, 403),
        ({"Host": "192.0.2.7"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": f"http://127.0.0.1:{port + 1}"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ):
        assert send(port, "/api/health", headers)[0] == status, headers
    opened = guard.Hosts.of("0.0.0.0", ["Lab.example"])
    assert all(map(opened.admit, ["localhost:80", "127.0.0.1:9", "192.0.2.7", "lab.example:8000"]))
    assert not any(map(opened.admit, ["site.example", ""]))


@pytest.mark.parametrize("site", [{}, {"Sec-Fetch-Site": "same-origin"}])
def test_behind_a_proxy_only_the_allowed_names_pages_are_let_in(small, site):
    with serving("runs/default", allowed=["lab.example", "192.0.2.7:8080"]) as port:
        own = f"127.0.0.1:{port}"  # nginx's default Host. The usual $host has no port.
        for host, origin, status in (
            (own, "https://lab.example", 200),
            (own, "http://192.0.2.7:8080", 200),
            ("lab.example", "http://lab.example:8080", 200),
            ("192.0.2.7", "http://192.0.2.7:8080", 200),
            (own, "http://localhost:8080", 200 if site else 403),
            (own, "http://192.0.2.7:9090", 200 if site else 403),
            ("lab.example:8000", "http://lab.example:9090", 200 if site else 403),
            (own, "http://rebound.example", 403),
            (own, "http://lab.example.site.example", 403),
            ("rebound.example", "http://rebound.example", 403),
        ):
            headers = {"Host": host, "Origin": origin} | site
            assert send(port, "/api/health", headers)[0] == status, headers
        sibling = {"Origin": "https://lab.example:9090", "Sec-Fetch-Site": "same-site"}
        assert send(port, "/api/health", sibling)[0] == 403


@pytest.mark.parametrize("host", ["upstream", "lab.example:8000", "127.0.0.1:8000"])
def test_the_advice_of_a_refused_name_works(small, host):
    headers, allowed = {"Host": host, "Origin": "https://lab.example"}, []
    for _ in range(3):
        with serving("runs/default", allowed=allowed) as port:
            status, reply = send(port, "/api/health", headers)
        if status == 200:
            break
        allowed.append(reply["error"].partition("--allow-host ")[2].removesuffix("."))
    assert (status, bool(allowed)) == (200, True)
    assert "takes one name" in refused("serve", "--port", 0, "--allow-host", "*")


def test_choices_may_come_in_several_fields(port):
    reply = send(port, image=Path("images/1.png"), question=COLOR, choices=["green,no", "red"])[1]
    assert {answer["answer"] for answer in reply["answers"]} == {"green", "no", "red"}


def test_nothing_is_computed_for_a_client_that_has_left(port, monkeypatch):
    answer, asked, busy, free = TrainedRun.answer, [], threading.Event(), threading.Event()

    def held_up(run, pairs, top):
        asked.append(pairs[0][1].text)
        busy.set()
        free.wait(30)
        return answer(run, pairs, top)

    monkeypatch.setattr(TrainedRun, "answer", held_up)
    sides = (8, 180, 240, 400)  # uvicorn stops reading when 64 kB of a body are waiting
    for side in sides:
        picture(0, size=(side, side)).save(f"{side}.png")
    first = request(port, image=Path("images/1.png"), question="First")
    busy.wait(30)
    leaving = [request(port, image=Path(f"{side}.png"), question="Left") for side in sides]
    time.sleep(0.3)  # for all to be queued
    for connection in leaving:
        connection.close()
    last = request(port, image=Path("images/1.png"), question="Last")
    send(port, "/api/health")
    free.set()
    assert (reply_to(first)[0], reply_to(last)[0], asked) == (200, 200, ["First", "Last"])


SLOW = """
import sys, time
from eval.serve import model_worker, server
from pipeline.cli.group import main
ask, server.STOP_SECONDS = model_worker.ModelWorker.ask, 1
def slow(worker, asked):
    while asked.question.text == "Slow" and not worker.is_stopping:
        time.sleep(0.01)
    yield from ask(worker, asked)
model_worker.ModelWorker.ask = slow
main(["serve", "--port", "0", "--json"])
"""


def test_sigterm_finishes_the_request_in_hand_and_refuses_the_rest(small):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SLOW], **pipes) as process:
        try:
            port = urlsplit(json.loads(process.stdout.readline())["url"]).port
            queued = [request(port, image=Path("images/1.png"), question="Slow") for _ in range(20)]
            queued.append(request(port, headers={"Content-Length": "999"}, body=b"--cut"))
            time.sleep(0.3)
            send(port, "/api/health")
        finally:
            process.terminate()
        replies, printed = [*map(reply_to, queued)], process.stderr.read()
    assert sorted(status for status, _ in replies) == [200] + [503] * 20
    assert all("stopping" in reply["error"] for status, reply in replies if status == 503)
    assert (printed, process.returncode) == ("Stopped.\n", 143)
