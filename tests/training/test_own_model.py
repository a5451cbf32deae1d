import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import pipeline
from tests.support.project import invoke, ok, refused, settings
from tests.training.test_training import same_weights

EXAMPLE = Path(__file__).parents[2] / "examples" / "stacked_attention.py"
OWN = settings(model="my_net:StackedAttention", word_vectors="none", **{"model.width": 64})


@pytest.fixture
def own(project, monkeypatch):
    Path("my_net.py").write_text(EXAMPLE.read_text() + '\nopen("imported", "w").close()\n')
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_net", None)


def test_the_example_learns_continues_and_serves_every_command(own):
    ok("train", *OWN, "--epochs", 2)
    ok("train", *OWN, "--epochs", 12)
    ok("train", *OWN, "--epochs", 12, "--run", "unbroken")
    assert same_weights("runs/default/last.safetensors", "unbroken/last.safetensors")
    assert ok("eval", "--split", "test")["overall"] > 70
    assert ok("ask", "images/0.png", "Name the tint")["answers"][0]["answer"] == "red"
    assert ok("report")["overall"] == ok("eval")["overall"]
    assert "model.width: has 64" in refused("train", *OWN, "--set", "model.width=8")
    for setting, message in (("model.hop=1", "'model.hops'"), ("top_k=5", "would ignore top_k")):
        assert message in refused("train", *OWN, "--set", setting, "--run", "new")


def test_someone_elses_run_imports_nothing_unasked(own):
    ok("train", *OWN, "--epochs", 1)
    shutil.copytree("runs/default", "runs/theirs")
    del sys.modules["my_net"]
    Path("imported").unlink()
    for command in (("eval",), ("ask", "images/0.png", "what?"), ("report",), ("train",)):
        assert invoke(*command, "--run", "runs/theirs").exit_code == 1
    with pytest.raises(pipeline.PipelineError, match="--trust-code"):
        pipeline.load_run("runs/theirs")
    assert not Path("imported").exists()
    assert ok("eval", "--run", "runs/theirs", "--trust-code")["questions"] == 18
    del sys.modules["my_net"]
    assert ok("eval")["questions"] == 18  # the one that was trained here needs no flag


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "updown", "scales": 3}, "would ignore scales"),
        ({"visual_relations": False, "top_k": 5}, "would ignore top_k"),
        ({"sentence_encoder": "x"}, "would ignore sentence_encoder"),
        ({"prior": True}, "--backbone siglip"),
        ({"model": "json:JSONDecoder"}, "subclass of pipeline.Model"),
        ({"model": "no_such_module:Net"}, "Cannot load"),
        ({"model": "resnet"}, "package.module:Class"),
    ],
    ids=str,
)
def test_a_setting_that_would_change_nothing_is_refused(project, given, message):
    assert message in refused("train", *settings(**given))
    assert not Path("runs").exists()


def test_the_stages_from_a_script_named_train(project):
    Path("train.py").write_text(
        "import torch, pipeline\n"
        "before = torch.get_rng_state()\n"
        "made = pipeline.extract('images', 'f.zarr', 'resnet18', 'random', stage=2, size=32)\n"
        "run = pipeline.train('f.zarr', epochs=1, settings=['word_vectors=none', 'scales=3'])\n"
        "assert pipeline.evaluate(split='val')['overall'] == run['epochs'][0]['val_accuracy']\n"
        "assert made['extracted'] == 24 and torch.equal(before, torch.get_rng_state())\n"
    )
    Path("eval.py").write_text("raise SystemExit('shadowed')")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_a_dataset_feeds_forked_workers_after_the_parent_has_read(project):
    data = pipeline.Dataset("features.zarr", ".", "val")
    first, store = data[0], pipeline.FeatureStore("features.zarr")
    assert (first["question"], first["answers"], len(data)) == ("What color is it?", ["red"], 18)
    loader = DataLoader(data, 4, num_workers=2, multiprocessing_context="fork", timeout=60)
    features = torch.cat([batch["features"] for batch in loader])
    assert torch.equal(features, store.read([3 + row // 3 for row in range(18)]))
    batch = pipeline.Dataset.collate([first, data[-1] | {"features": first["features"][:2]}])
    assert batch["mask"].sum(1).tolist() == [16, 2]


class OnSentences(pipeline.Model):
    inputs = ("sentences",)

    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        self.output = torch.nn.Linear(shape.sentence_units, shape.answers)

    def forward(self, batch):
        assert batch.features is None
        return self.output(batch.sentences)


def test_a_model_gets_the_inputs_that_it_declares_and_so_does_its_pack(project, tiny):
    own = {"model": OnSentences, "sentence_encoder": str(tiny["sentence_encoder"])}
    pipeline.train(settings=own, epochs=1)
    ok("pack", "--output", "model.vqa")
    assert (
        ok("eval", "--run", "model.vqa", "--images", "images")["overall"] == ok("eval")["overall"]
    )
    with pytest.raises(pipeline.PipelineError, match="would ignore word_vectors"):
        pipeline.train(run="other", settings=own | {"word_vectors": "none"})
