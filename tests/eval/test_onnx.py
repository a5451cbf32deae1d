"""The ONNX folder, asked as its users would, in a process that has only its requirements."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline.data.options import DataOptions
from pipeline.export import answer as program
from pipeline.export import api, check
from pipeline.export.folder import _bounds
from pipeline.inference.evaluation import evaluate_run
from pipeline.models.top_down import GatedTanh
from pipeline.runs.folder import open_run
from tests.pictures.test_dicom import scan
from tests.support.kinds import STEPS, train_kind
from tests.support.project import TINY, ok, picture, refused, settings, write_project

pytestmark = pytest.mark.usefixtures("two_members")
QUESTION = "Name the tint, left of the zebra"
ONNX = ("pack", "--format", "onnx", "--output")
# Runs a script, and fails any import that the folder's own code makes beyond its requirements.
ONLY_REQUIRED = """
import builtins, runpy, sys
allowed, *sys.argv = sys.argv[1:]
allowed = {*allowed.split(), *sys.stdlib_module_names, "vqa_runtime"}
def checked(name, globals=None, *rest, real=builtins.__import__, **more):
    own = (globals or {}).get("__name__", "").startswith(("__main__", "vqa_runtime"))
    if own and name.partition(".")[0] not in allowed:
        raise ModuleNotFoundError(name)
    return real(name, globals, *rest, **more)
sys.modules["torch"], builtins.__import__ = None, checked
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def answer(folder, *arguments, without=()):
    names = re.findall(r"^\w+", Path(folder, "requirements.txt").read_text(), re.M)
    allowed = " ".join({*names, "PIL"} - {*without})
    command = [sys.executable, "-c", ONLY_REQUIRED, allowed, f"{folder}/answer.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def batch(folder, rows, *arguments):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    done = answer(folder, "--batch", "rows.jsonl", *arguments)
    assert not done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def like(reply):
    near = {key: pytest.approx(reply[key], abs=2e-4) for key in ["confidence"]}
    return reply | near | {"answers": [pytest.approx(one, abs=2e-4) for one in reply["answers"]]}


@pytest.fixture(scope="module")
def exported_once(tmp_path_factory, tiny):
    """`fit`, and the relation model on a ResNet, with pretrained word vectors."""
    write_project(folder := tmp_path_factory.mktemp("onnx"))
    with (folder / "val.csv").open("a") as table:  # an answer that one member never learns
        table.write("3.png,Name the shade,maroon\n")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.inference.familiarity.FEWEST_FOR_TOPICS", 1)
        train_kind("fit", tiny)
        ok("extract", "--images", "images", *TINY, "--precision", "fp32")
        narrow = settings(classifier_width=32, precision="fp32", top_k=5)
        ok("train", *STEPS, *narrow, "--run", "runs/relation")
        results = {kind: ok(*ONNX, kind, "--run", f"runs/{kind}") for kind in ("fit", "relation")}
    return folder, results


@pytest.fixture
def exported(exported_once, tmp_path):
    shutil.copytree(exported_once[0], tmp_path, dirs_exist_ok=True)
    return exported_once[1]


@pytest.fixture
def graphs_reused(exported, exported_once, monkeypatch):
    """Spares the seconds that tracing takes."""

    def copy(model, folder):
        for graph in exported_once[0].glob("relation/*.onnx"):
            shutil.copy(graph, folder)

    monkeypatch.setattr("pipeline.export.folder.write_graphs", copy)
    return (*ONNX, "relation", "--run", "runs/relation")


def odd_pictures():
    values = np.random.default_rng(0).integers(0, 4096, (40, 48), np.uint16)
    patches = Image.fromarray(np.random.default_rng(1).integers(0, 256, (3, 3, 4), np.uint8))
    (exif := Image.Exif())[274] = 6
    patches.convert("RGB").resize((48, 40)).save("turned.jpg", exif=exif)
    patches.save("clear.png")
    Image.fromarray(values).save("deep.png")
    Image.fromarray(values).save("deep.tif")
    Path("scan.dcm").write_bytes(scan(values))
    return ["turned.jpg", "clear.png", "deep.png", "deep.tif", "scan.dcm"]


@pytest.mark.parametrize("kind", ["fit", "relation"])
def test_the_folder_prints_what_ask_does(exported, kind):
    run, result = ("--run", f"runs/{kind}"), exported[kind]
    expected = ok("eval", *run)
    assert (result["overall"], result["questions"]) == (expected["overall"], expected["questions"])
    assert (result["run_overall"], result["changed"]) == (result["overall"], 0)

    options = ("--choices", "RED, blue,red", "--top", "1", "--min-confidence", "0.2")
    for words in (("images/0.png", "What color is it?"), ("images/1.png", "Tint", *options)):
        assert json.loads(answer(kind, *words).stdout) == like(ok("ask", *words, *run))
    rows = [{"image": name, "question": "What color is it?"} for name in odd_pictures()]
    rows += [{"image": "images/2.png", "question": q} for q in (QUESTION, "这是什么", "is " * 100)]
    replies = batch(kind, rows, "--min-confidence", "0.1")
    asked = [ok("ask", *row.values(), "--min-confidence", "0.1", *run) for row in rows]
    assert replies == [like(one) for one in asked]
    assert {word for reply in replies for word in reply["unfamiliar"]} == {"picture", "question"}

    samples = answer(kind, "--batch", f"{kind}/samples/inputs.jsonl").stdout
    assert samples == Path(kind, "samples/outputs.jsonl").read_text()


def test_a_picture_of_val_is_left_to_the_members_that_never_saw_it(exported, monkeypatch):
    sent, replies = [], check._replies
    monkeypatch.setattr(
        check, "_replies", lambda *given: sent.append([*replies(*given)]) or sent[-1]
    )
    model, run = pipeline.load_run("runs/fit", "cpu"), open_run(Path("runs/fit"))
    check.score(Path("fit"), model, model, check.held_out(run, model, (), None, DataOptions()))
    sure = evaluate_run(run, "val", None, None, model.device).confidence
    found = sorted(reply["answers"][0]["probability"] for reply in sent[0])
    assert found == pytest.approx(sorted(sure), abs=2e-4)

    ok("pack", "--run", "runs/fit", "--output", "model.vqa")
    assert "TRAINED ON" in ok("eval", "--run", "model.vqa", "--images", "images")["warnings"][0]


def test_what_cannot_be_answered_is_refused(exported):
    odd_pictures()
    picture(0).save("two.gif", save_all=True, append_images=[picture(1)])
    good = {"image": "images/0.png", "question": QUESTION}
    faults = {
        "several frames": {"image": "two.gif"},
        "No such file": {"image": "gone.png"},
        "cannot be decoded": {"image": "train.csv"},
        "no words": {"question": "??"},
        "limit is 100": {"question": "a " * 101},
        "and not 'teal'": {"choices": ["red", "teal"]},
        "as a list": {"choices": "red,blue"},
        "Line 8 is not": {"question": None},
    }
    ignored = {"id": 7, "answer": "red", "choices": None}
    *failed, last = batch("fit", [*(good | fault for fault in faults.values()), good | ignored])
    assert [c for c, reply in zip(faults, failed, strict=True) if c not in reply["error"]] == []
    assert last["prediction"]
    assert "two or more" in answer("fit", "images/0.png", QUESTION, "--choices", "red,RED,").stderr
    done = answer("fit", "scan.dcm", QUESTION, without=["pydicom"])
    assert (done.returncode, done.stdout) == (1, "")
    assert "the rest of requirements.txt" in done.stderr


def test_the_folder_has_no_path_and_no_telemetry(exported, exported_once):
    secrets = (exported_once[0].name, Path(pipeline.__file__).parents[1], ".csv", ".zarr")
    for file in filter(Path.is_file, Path("fit").rglob("*")):
        assert not any(os.fsencode(secret) in file.read_bytes() for secret in secrets), file
    assert "onnxruntime" not in sys.modules
    Path("fit/onnxruntime.py").write_text("import os; exit(os.environ['ORT_DISABLE_TELEMETRY'])")
    assert answer("fit", "images/0.png", QUESTION).stderr == "1\n"


def test_a_new_environment_gets_libraries_that_the_folder_can_use(monkeypatch):
    """transformers holds tokenizers below 1.0 here, and nothing does where the folder goes."""
    unusable = SimpleNamespace(compile=lambda: "compiled")
    monkeypatch.setattr(program, "Tokenizer", SimpleNamespace(from_str=lambda text: unusable))
    assert program._tokenizer(Path(__file__)) == "compiled"
    monkeypatch.setattr("pipeline.export.folder.version", str)
    assert [*map(_bounds, ["0.23.3", "13.1.0"])] == [">=0.23.3,<2", ">=13.1.0,<14"]


def test_a_folder_that_would_answer_otherwise_is_not_written(graphs_reused, monkeypatch):
    whole, write = Path("relation/checksums.json").read_text(), api.write_folder

    def blurred(model, folder):
        write(model, folder)
        about = (folder / "model.json").read_text()
        (folder / "model.json").write_text(about.replace("bilinear", "nearest"))

    monkeypatch.setattr(api, "write_folder", blurred)
    assert "a probability differs" in refused(*graphs_reused)
    assert Path("relation/checksums.json").read_text() == whole
    assert not [*Path("relation").glob(".*")]


def test_a_score_that_rounding_cannot_explain_is_refused(graphs_reused, monkeypatch):
    """As if the run's int8 were broken: the folder is right in float32, and far from the run."""
    explained = check._explained

    def spoilt(*arguments):
        found, is_own = explained(*arguments), arguments[-1] == "Asking the run"
        return [one._replace(answers=one.answers[::-1]) for one in found] if is_own else found

    monkeypatch.setattr(check, "_explained", spoilt)
    assert "rounding does not explain" in refused(*graphs_reused, "--split", "train")


@given(st.integers(0, 60), st.integers(1, 20))
def test_gains_that_cancel_are_chance_and_one_sided_ones_are_not(pictures, each):
    owner = np.repeat(np.arange(2 * pictures + 1), each)
    assert not check.beyond_chance((-1.0) ** owner, owner)
    assert check.beyond_chance(-np.ones(len(owner)), owner) == (pictures >= 5)


def test_moved_pictures_are_named_and_others_files_are_kept(graphs_reused, monkeypatch):
    Path("images").rename("moved")
    monkeypatch.setattr("pipeline.store.catalogue.relocated", lambda n, o, *_: ["gone"] * len(o))
    assert "--images DIR" in refused(*graphs_reused)
    result = pipeline.pack("runs/relation", output="relation", format="onnx", images="moved")
    assert (result["split"], result["images"]) == ("val", 6)
    Path("relation/answer.py").write_text("# mine now")
    Path("linked").mkdir()
    Path("linked/pictures").symlink_to("../moved")
    for output in ("relation", "moved", "val.csv", "linked"):
        assert "Choose a" in refused(*graphs_reused, "--images", "moved", "--output", output)
    assert Path("relation/answer.py").read_text() == "# mine now"


@pytest.mark.parametrize("kind", ["blip-summary", "question-only"])
def test_what_cannot_be_exported_is_refused(project, tiny, kind, monkeypatch):
    run = ("--run", train_kind(kind, tiny))
    forward = GatedTanh.forward  # as a model of one's own may, it now branches on a value
    monkeypatch.setattr(GatedTanh, "forward", lambda s, x: forward(s, x if x.sum() else -x))
    assert "Leave --format out" in refused(*ONNX, "out", *run)
    assert ok("pack", "--output", "out", *run)["bytes"]
