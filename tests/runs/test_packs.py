import signal
from pathlib import Path

import pytest

import pipeline
from pipeline.runs import pack
from pipeline.system import outputs, tensors
from tests.support.kinds import train_kind
from tests.support.project import invoke, ok, refused, write_project


@pytest.fixture
def light(tmp_path, tiny):
    write_project(tmp_path, 12)
    return ("--run", train_kind("siglip-summary", tiny))


def hidden():
    return sorted(path.name for path in Path().glob(".model.vqa*"))


def test_a_pack_that_would_answer_otherwise_is_not_written(light, monkeypatch):
    ok("pack", *light, "--output", "model.vqa")
    whole, member = Path("model.vqa").read_bytes(), pack.Member

    def shuffled(manifest, weight, vocabulary, *rest):
        return member(manifest, weight, vocabulary | {"words": vocabulary["words"][::-1]}, *rest)

    monkeypatch.setattr(pack, "Member", shuffled)
    assert "would not answer as" in refused("pack", *light, "--output", "model.vqa")
    assert (Path("model.vqa").read_bytes(), hidden()) == (whole, [])


def test_eval_takes_a_pack_with_images(light):
    ok("pack", *light, "--output", "model.vqa")
    assert "--images" in refused("eval", "--run", "model.vqa")
    ours = ok("eval", "--run", "model.vqa", "--images", "images", "--per-question")
    assert ours["perQuestion"] == ok("eval", *light, "--per-question")["perQuestion"]
    assert ok("eval", "--results", ours["results"])["overall"] == ours["overall"]
    Path("images/3.png").unlink()
    assert "--skip-missing" in refused("eval", "--run", "model.vqa", "--images", "images")
    rest = pipeline.evaluate("model.vqa", images="images", skip_missing=True)
    assert (rest["questions"], rest["left_out"]) == (15, 3)


def test_pack_continues_after_a_signal_and_tidies_up_after_a_kill(light, monkeypatch):
    replace = Path.replace

    def stopping(source, target):
        replace(source, target)
        if Path(target).name == "model.vqa":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping)
        assert invoke("pack", *light, "--output", "model.vqa").exit_code == 130
    Path(".model.vqa.4242.partial").write_bytes(b"left by a kill")
    Path(".model.vqa.1.old.7.partial").write_bytes(b"another output's")
    ok("pack", *light, "--output", "model.vqa")
    assert hidden() == [".model.vqa.1.old.7.partial"]


def test_a_second_writer_of_one_output_is_refused():
    with outputs.writing(Path("out.txt"), "a test") as partial:
        partial.write_text("first")
        with pytest.raises(pipeline.PipelineError, match="Another command"):
            outputs.writing(Path("out.txt"), "a test").__enter__()
    assert Path("out.txt").read_text() == "first"


@pytest.mark.parametrize("packed", [False, True])
def test_ctrl_c_while_tensors_load_is_an_interrupt_and_not_damage(light, monkeypatch, packed):
    ok("pack", *light, "--output", "model.vqa")
    safe_open = tensors.safe_open

    def interrupted(*arguments):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:  # as torch does, inside safetensors
            raise ValueError("could not determine the shape") from error
        return safe_open(*arguments)

    monkeypatch.setattr(tensors, "safe_open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pipeline.load_run("model.vqa" if packed else light[1])
