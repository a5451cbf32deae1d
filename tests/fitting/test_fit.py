import shutil
import time
from pathlib import Path

import pytest
import torch

import pipeline
from pipeline.encoders.defaults import DEFAULT_SOURCES, SIGLIP
from pipeline.fitting import candidates
from pipeline.fitting.blending import blend
from pipeline.fitting.candidates import Fitting
from pipeline.inference.calibration import temperatures_for
from pipeline.models.ensemble import Ensemble
from pipeline.priors.blip import Blip
from pipeline.runs.folder import BEST, Run
from pipeline.system.prefetch import using_threads
from pipeline.training.loop import Trainer
from tests.support import checkpoints
from tests.support.project import invoke, ok, refused, settings


@pytest.fixture
def fit(project, tiny):
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=32, epochs=3)
    return ("fit", "--images", "images", "--weights", tiny["siglip"], *small)


def test_a_new_default_encoder_is_for_new_runs_only(fit, tiny, monkeypatch):
    default = (*fit[:3], *fit[5:], "--set", "epochs=1")
    monkeypatch.setattr(candidates, "PARTS", 2)
    monkeypatch.setitem(DEFAULT_SOURCES, SIGLIP, str(tiny["siglip"]))
    before = ok(*default)["overall"]
    checkpoints.make_siglip(Path("later"), seed=1)
    monkeypatch.setitem(DEFAULT_SOURCES, SIGLIP, "later")
    assert ok(*default)["overall"] == before
    assert [store.name for store in Path("runs").glob("*.zarr")] == ["siglip.zarr"]
    ok(*fit, "--set", "epochs=1", "--run", "runs/named")
    assert [store.name for store in Path("runs").glob("*.zarr")] == ["siglip.zarr"]
    ok(*default, "--run", "runs/new")
    assert pipeline.load_run("runs/new").members[0].manifest.identity.weights_source == "later"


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
        == ok("eval", "--run", "runs/default/question-only")["overall"]  # val is large here
    )
    assert sum(row["share"] for row in result["candidates"]) == pytest.approx(1, abs=0.01)
    assert Path(result["report"]).exists()
    assert "pipeline fit" in refused("train")

    scores = ok("eval", "--split", "test")
    Path("test.csv").write_text("not a table")
    assert ok(*best)["overall"] == result["overall"]
    shutil.copytree("runs/default", "alone")
    shutil.rmtree("runs")
    read, asked = Blip.read, []
    monkeypatch.setattr(Blip, "read", lambda s, f, texts: asked.extend(texts) or read(s, f, texts))
    alone = pipeline.load_run("alone")
    answers = alone.ask("images/0.png", "What color is it?")
    assert len(asked) == 1 < sum("blip" in run.path.name for run in alone.members)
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
    assert blend(logits, truth)[0] == pytest.approx([0.5, 0.5, 0], abs=0.08)


@pytest.mark.parametrize("shared", [False, True])
def test_blending_counts_the_question_once(shared):
    torch.manual_seed(0)
    question, *evidence = torch.randn(3, 2000, 6)
    evidence = torch.stack([evidence[0]] * 2 if shared else evidence)
    whole = question + (evidence[0] if shared else evidence.sum(0))
    truth = torch.eye(6)[whole.softmax(1).multinomial(1)[:, 0]]
    assert blend(question + evidence, truth, question)[1] == pytest.approx(1 - shared, abs=0.15)


def test_closed_questions_get_a_temperature_of_their_own():
    torch.manual_seed(0)
    true = torch.randn(4000, 30)
    true[:2000, 2:] = -30
    scores = torch.eye(30)[true.softmax(1).multinomial(1)[:, 0]]
    logits = true * torch.tensor([3, 0.8]).repeat_interleave(2000)[:, None]
    temperature, closed = temperatures_for(logits, scores, False)
    found = Ensemble([], (), temperature, closed=closed).probabilities(logits)
    assert (found.amax(1) - true.softmax(1).amax(1)).abs().mean() < 0.02


def test_candidates_train_on_other_cores_as_they_would_here(fit, monkeypatch):
    trained, train = [], Trainer._learn_epoch

    def slowly(trainer):  # or this process would finish all before another had started
        trained.append(trainer.run.path)
        for _ in range(600 * ("aside" in trainer.run.path.parts)):
            if len([*aside.glob(f"*/{BEST}")]) < 2:
                time.sleep(0.1)
        train(trainer)

    aside = Path("runs/aside/candidates")
    monkeypatch.setattr(Trainer, "_learn_epoch", slowly)
    with using_threads(2):
        ok(*fit, "--run", "runs/here")
        monkeypatch.setattr(candidates, "TINY", 0)
        ok(*fit, "--run", "runs/aside")
    assert 1 <= len({path for path in trained if "aside" in path.parts}) < len([*aside.iterdir()])
    for run in Path("runs/here/candidates").iterdir():
        both = (Run(Path("runs", name, "candidates", run.name)) for name in ("here", "aside"))
        torch.testing.assert_close(*(r.tensors(BEST)[0] for r in both), rtol=0, atol=0)
