import shutil
from pathlib import Path

import pytest
import torch

import pipeline
from pipeline.fitting.blending import blend
from pipeline.fitting.candidates import Fitting
from tests.support.project import invoke, ok, refused, settings


@pytest.fixture
def fit(project, tiny):
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32, epochs=3)
    return ("fit", "--images", "images", "--weights", tiny["siglip"], *small)


def test_fit_makes_an_ordinary_run_continues_and_never_reads_tests_answers(fit, tiny, monkeypatch):
    best, train, calls = (*fit, "--blip-weights", tiny["blip"]), Fitting._train, []

    def killed(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Fitting, "_train", killed)
        assert "Fitting 63 questions and 24 pictures" in refused(*best)
    assert "Repeat its `pipeline fit`" in refused("eval")
    done = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("last.safetensors")}
    result = ok(*best)
    assert len(done) == 2
    assert all(file.stat().st_mtime_ns == written for file, written in done.items())
    assert result["overall"] == ok("eval")["overall"]
    assert (
        result["question_only"]
        == ok("eval", "--run", "runs/default/candidates/question-only")["overall"]
    )
    assert sum(row["share"] for row in result["candidates"]) == pytest.approx(1, abs=0.01)
    assert Path(result["report"]).exists()
    assert "pipeline fit" in refused("train")

    scores = ok("eval", "--split", "test")
    Path("test.csv").write_text("not a table")
    assert ok(*best)["overall"] == result["overall"]
    shutil.copytree("runs/default", "alone")
    shutil.rmtree("runs")
    answers = pipeline.load_run("alone").ask("images/0.png", "What color is it?")
    assert (
        f'"answer": "{answers[0].answer}"'
        in Path("alone", Path(scores["results"]).name).read_text()[:150]
    )


def test_fit_in_folds_prints_a_table(fit):
    Path("val.csv").unlink()
    said = invoke(*fit, "--folds", 2, "--set", "epochs=1")
    assert said.exit_code == 0, said.stderr
    assert all(text in said.stdout for text in ("what the picture adds", "pooled", "45 questions"))
    scores = ok("eval", "--run", "runs/default/fold-2")
    assert f"{scores['overall']:6.2f}  runs/default/fold-2" in said.stdout
    assert (scores["split"], scores["trained_on_images"]) == ("fold", 0)


def test_fit_refuses_before_the_long_work(fit):
    assert "chooses model itself" in refused(*fit, "--set", "model=relation")
    Path("images/12.png").unlink()
    assert "12.png" in refused(*fit)
    assert not Path("runs").exists()


def test_blending_drops_noise_and_averages_what_errs_apart():
    torch.manual_seed(0)
    truth = torch.eye(6)[torch.randint(6, (600,))]
    logits = torch.stack([truth, truth, 0 * truth]) + torch.randn(3, 600, 6)
    assert blend(logits, truth) == pytest.approx([0.5, 0.5, 0], abs=0.08)
