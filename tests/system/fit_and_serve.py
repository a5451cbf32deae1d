"""For tests/container.sh: fit a tiny data set in the current folder, and ask its server.

It needs only the installed package. Any arguments go to `pipeline fit`.
"""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import urllib3
from PIL import Image

TINTS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
QUESTION, PICTURE = "What colour is it?", Path("tints/images/0.png")


def pipeline(*arguments):
    return json.loads(subprocess.check_output(["pipeline", *arguments, "--json"]))


def write_data():
    PICTURE.parent.mkdir(parents=True)
    rows = {split: ["image,question,answer"] for split in ("train", "val", "test")}
    for number in range(36):
        name, tint = list(TINTS.items())[number % 3]
        Image.new("RGB", (64, 64), tuple(value + number for value in tint)).save(
            PICTURE.with_stem(str(number))
        )
        split = "test" if number < 3 else "val" if number < 9 else "train"
        rows[split].append(f"{number}.png,{QUESTION},{name}")
        rows[split] += [
            f"{number}.png,Is it {other}?,{'yes' if other == name else 'no'}" for other in TINTS
        ]
    for split, lines in rows.items():
        Path(f"tints/{split}.csv").write_text("\n".join(lines))


def ask_server(run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = subprocess.Popen(["pipeline", "serve", "--run", run, "--port", str(port)])
    try:
        for _ in range(300):
            assert server.poll() is None, "serve has stopped"
            try:
                if urllib3.request("GET", f"{url}/api/health", retries=False).status == 200:
                    break
            except urllib3.exceptions.HTTPError:
                pass
            time.sleep(1)
        page = urllib3.request("GET", url)
        assert (page.status, page.headers["Content-Type"][:9]) == (200, "text/html")
        form = {"image": (PICTURE.name, PICTURE.read_bytes(), "image/png"), "question": QUESTION}
        answer = urllib3.request("POST", f"{url}/api/ask", fields=form, timeout=120)
        assert answer.status == 200, answer.data
        return answer.json()
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    write_data()
    fitted = pipeline("fit", "--images", "tints/images", "--data", "tints", *sys.argv[1:])
    assert {"run", "overall", "question_only", "seconds"} <= fitted.keys()
    assert pipeline("eval", "--split", "test", "--run", fitted["run"])["questions"] == 12
    asked = pipeline("ask", str(PICTURE), QUESTION, "--run", fitted["run"])
    served = ask_server(fitted["run"])
    assert asked.keys() <= served.keys()
    best = served["answers"][0]["answer"]
    assert best == asked["answers"][0]["answer"]
    print(f"fit scored {fitted['overall']:.1f} on val, and serve answered {best}.")
