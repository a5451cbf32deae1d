import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import pipeline
from pipeline.presets import PRESETS
from pipeline.settings import Asked, flat, gather
from pipeline.system.files import locked
from pipeline.text.vocabulary import Vocabulary
from pipeline.text.word_vectors import initial_vectors
from pipeline.training.defaults import Facts, resolve
from pipeline.training.targets import Targets
from tests.support.project import TINY, invoke, ok, picture, refused, spawn

RUN = Path("runs/default")


def same_weights(a, b):
    ours, theirs = load_file(a), load_file(b)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def test_the_three_commands_on_the_official_files(shared):
    for name in ("coco", "vqa"):
        Path(name).symlink_to(shared / "vqa2" / name)
    assert ok("extract", "--images", "coco/", *TINY)["extracted"] == 148
    epochs = ok("train", "--epochs", 1)["epochs"]
    scores = ok("eval", "--split", "val")
    assert (scores["questions"], scores["rule"], scores["trained_on"]) == (229, "2021", 0)
    assert scores["overall"] == epochs[0]["val_accuracy"]
    assert ok("eval", "--results", scores["results"])["perAnswerType"] == scores["perAnswerType"]
    test = ok("eval", "--split", "test")
    assert test["overall"] is None
    assert len(json.loads(Path(test["results"]).read_text())) == 38


def test_the_model_learns_from_the_picture(trained):
    assert ok("eval", "--split", "test")["overall"] > 70
    ok("train", "--run", "blind", "--set", "image=false", "--epochs", 3)
    assert ok("eval", "--split", "test", "--run", "blind")["overall"] < 60


def test_twenty_questions_are_learnt_to_100_with_the_defaults(project):
    answers = ["None", "NA", "007", "TRUE", "A+", "A-", "two words"]
    rows = [f"{n // 2}.png,{('this', 'that')[n % 2]} one?,{answers[n % 7]}" for n in range(20)]
    for split in ("train", "val"):
        Path(f"{split}.csv").write_text("\n".join(["image,question,answer", *rows]))
    ok("train")
    scores = ok("eval")
    assert scores["overall"] == 100
    given = {record["answer"] for record in json.loads(Path(scores["results"]).read_text())}
    assert given == set(answers)


def test_a_split_that_was_trained_on_is_called_out(trained):
    assert "TRAINED ON 45 of the 45" in invoke("eval", "--split", "train").stderr
    with Path("test.csv").open("a") as file:
        file.write(Path("train.csv").read_text().splitlines()[1])
    assert ok("eval", "--split", "test")["trained_on"] == 1


def test_training_on_both_splits_keeps_the_last_epoch(project):
    result = ok("train", "--set", "splits=train,val", "--epochs", 2)
    assert (result["best_epoch"], result["epochs"][1]["val_accuracy"]) == (2, None)
    assert ok("eval")["trained_on"] == 18


def test_more_epochs_continue_the_same_run(trained):
    history = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
    assert ok("train")["epochs"] == history
    assert ok("train", "--epochs", 7)["epochs"][:6] == history
    ok("train", "--epochs", 7, "--run", "unbroken")
    assert same_weights(RUN / "last.safetensors", "unbroken/last.safetensors")


def test_other_settings_data_or_features_are_refused(trained):
    before = {file: file.read_bytes() for file in RUN.glob("[!.]*.*")}
    assert "top_k: has 100, asked for 5" in refused("train", "--set", "top_k=5")
    assert "pipeline train" in refused("finetune", "--images", "images", "--run", RUN)
    ok("extract", "--images", "images", *TINY, "--size", 40, "--features", "other.zarr")
    for command in ("train", "eval"):
        assert "size: has 32, asked for 40" in refused(command, "--features", "other.zarr")
    with locked(RUN):
        assert "Another command" in spawn("train").stderr
    picture(99).save("images/20.png")
    Path("features.zarr").rename("old.zarr")
    ok("extract", "--images", "images", *TINY)
    assert "other data" in refused("train")
    assert all(file.read_bytes() == content for file, content in before.items())


def test_leaving_out_a_setting_asks_for_its_default(project):
    ok("train", "--epochs", 1, "--set", "fusion_gate=false", "--set", "batch_size=5")
    message = refused("train")
    assert "fusion_gate: has False, asked for True" in message
    assert "batch_size: has 5, asked for auto" in message


def test_missing_images_stop_before_the_first_step(project):
    with Path("val.csv").open("a") as file:
        file.write("gone.png,what,x\ngone.png,why,x\nlost.png,what,x\n")
    assert "3 of 21 questions ask about 2 images" in (message := refused("train"))
    assert "gone.png, lost.png" in message
    assert not RUN.exists()


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(trained, monkeypatch):
    before = (RUN / "last.safetensors").read_bytes()
    monkeypatch.setattr(Targets, "loss", lambda self, logits, rows: logits.sum() * torch.nan)
    assert "not finite" in refused("train", "--epochs", 7, "--set", "checkpoint_seconds=0")
    assert (RUN / "last.safetensors").read_bytes() == before


def test_running_out_of_gpu_memory_is_one_message(project, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("pipeline.training.loop._backward", fail)
    assert "batch_size" in refused("train").partition("Out of GPU memory")[2]


def test_ask_needs_only_the_run_and_agrees_with_eval(trained):
    expected = [r["answer"] for r in json.loads(Path(ok("eval")["results"]).read_text())]
    rows = [line.split(",") for line in Path("val.csv").read_text().splitlines()[1:]]
    RUN.rename("moved")
    shutil.rmtree("features.zarr")
    run = pipeline.load_run("moved")
    paths, questions = [f"images/{row[0]}" for row in rows], [row[1] for row in rows]
    assert [answers[0].answer for answers in run.ask(paths, questions)] == expected
    printed = ok("ask", paths[0], questions[0], "--run", "moved")["answers"]
    assert printed == run.ask(Image.open(paths[0]), questions[0])
    assert printed[0]["probability"] >= printed[1]["probability"] > 0
    assert "has no words" in refused("ask", paths[0], "?", "--run", "moved")
    assert "none.png" in refused("ask", "none.png", "what?", "--run", "moved")


def test_later_sources_of_settings_win():
    Path("c.toml").write_text('top_k = 7\nseed = 1\nrule = 2021\n[model]\nscales = [3, "all"]')
    found = gather(
        "relation-k-20", Path("c.toml"), ["seed=2", "epochs=3", "dropout=.5"], epochs=4
    ).given
    keys = ("word_vectors", "top_k", "rule", "scales", "seed", "epochs", "dropout")
    assert [found[key] for key in keys] == ["glove", 7, "2021", (3, "all"), 2, 4, 0.5]
    for name in PRESETS:
        assert gather(name).recipe.rule == "2016"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "learnig_rate=1"], "Did you mean 'learning_rate'?"),
        (["--set", "top_k=many"], "Cannot set top_k"),
        (["--set", "scales=4"], "odd"),
        (["--set", "loss=hinge"], "softmax, binary"),
        (["--set", "top_k"], "KEY=VALUE"),
        (["--epochs", "0"], "Cannot set epochs"),
        (["--preset", "relations"], "Did you mean 'relation'?"),
        (["--preset", "attention-152"], "pipeline finetune"),
        (["--config", "none.toml"], "none.toml"),
        (["--device", "tpu"], "Unknown device"),
        ([], "pipeline extract"),
    ],
)
def test_mistakes_name_their_mend(arguments, message):
    assert message in refused("train", *arguments)


@pytest.mark.parametrize("loss", ["softmax", "binary"])
def test_the_loss_equals_pytorchs_on_dense_targets(loss):
    answers = [["a"] * 7 + ["B"] * 2 + ["rare"], ["b"], ["other"]]
    table = pa.table({"question": ["q"] * 3, "answers": answers, "alternatives": [False] * 3})
    vocabulary = Vocabulary.of(table, 2)
    targets, logits = Targets(table, vocabulary, loss), torch.randn(2, 2)
    assert (vocabulary.answers, targets.learnable.tolist()) == (["a", "B"], [0, 1])
    functional = torch.nn.functional
    function, dense = {
        "softmax": (functional.cross_entropy, [[0, 1], [7 / 9, 2 / 9]]),
        "binary": (functional.binary_cross_entropy_with_logits, [[0, 1], [1, 0.6]]),
    }[loss]
    expected = function(logits, torch.tensor(dense), reduction="sum")
    torch.testing.assert_close(targets.loss(logits, targets.wanted(np.array([1, 0]))), expected)


def test_word_vectors_from_a_file_and_by_name(monkeypatch):
    text = "2 3\nParis 1 2 3\nat name@domain.com 9 9 9\n\nat 4 5 6\r\n"
    Path("v.txt").write_text(text)
    with zipfile.ZipFile("glove.6B.zip", "w") as archive:
        archive.writestr("glove.6B.50d.txt", "at 0 0 0")
        archive.writestr("glove.6B.300d.txt", text)
    monkeypatch.setattr(
        "pipeline.text.word_vectors.fetch", lambda repository, name, mend: Path(name)
    )
    for source in ("v.txt", "glove"):
        vocabulary = Vocabulary(["<unknown>", "at", "paris", "new"], ["At_Paris", "other", "?"])
        vectors, answers, _ = initial_vectors(vocabulary, source, 0)
        assert answers[0].tolist() == [2.5, 3.5, 4.5]
        assert (len(vectors), len(answers.unique(dim=0))) == (4, 3)
        assert vectors[:3].tolist() == [[0, 0, 0], [4, 5, 6], [1, 2, 3]]
        assert vectors[3].any()


def test_a_papers_preset_with_real_glove_lines(project, shared):
    glove = shared / "formats" / "glove.6B.300d.head.txt"
    ok("train", "--preset", "relation", "--set", f"word_vectors={glove}", "--epochs", 1)
    words = json.loads((RUN / "vocabulary.json").read_text())["words"]
    vector = load_file(RUN / "word_vectors.safetensors")["vectors"][words.index("the")]
    assert vector[0] == pytest.approx(float(glove.read_text().split()[1]))


def test_settings_follow_the_size_of_the_data():
    tiny, small, large = (flat(*resolve(Asked(), Facts(n))) for n in (20, 5534, 443_757))
    assert [s["batch_size"] for s in (tiny, small, large)] == [8, 64, 512]
    assert (small["dropout"], small["feature_noise"]) == (0.3, 0.5)
    assert (large["dropout"], large["feature_noise"], large["learning_rate"]) == (0.1, 0, 7e-4)
    assert (large["word_dropout"], large["inner_rate"]) == (0, 1)
    assert resolve(Asked({"dropout": 0, "epochs": 5}), Facts(20))[1].patience == 0


def test_too_many_locations_are_refused(project):
    ok(
        "extract",
        "--images",
        "images",
        *TINY,
        "--stage",
        1,
        "--size",
        260,
        "--features",
        "big.zarr",
    )
    assert "4,225 are past the limit" in refused("train", "--features", "big.zarr")


def test_the_second_papers_baseline_continues_exactly(project):
    train = ("train", "--preset", "updown-34", "--set", "word_vectors=none", "--epochs")
    assert "not the paper's" in invoke(*train, 1).stderr
    ok(*train, 2)
    ok(*train, 2, "--run", "unbroken")
    assert same_weights(RUN / "last.safetensors", "unbroken/last.safetensors")
    assert ok("eval")["questions"] == 18


def test_each_accepted_spelling_is_a_whole_target():
    table = pa.table({"question": ["q"], "answers": [list("abcd")], "alternatives": [True]})
    targets = Targets(table, Vocabulary.of(table, 4), "binary")
    assert targets.wanted(np.array([0])).weights.tolist() == [1] * 4
