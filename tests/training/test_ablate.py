from pathlib import Path

import pytest

from pipeline.settings import Asked
from tests.support.project import invoke, ok, refused
from train.variants import load_table

SHARED = 'epochs = 1\nword_vectors = "none"\nclassifier_width = 16\n'
ENCODER = 'backbone = "resnet18"\nweights = "random"\nstage = 2\nsize = 40\n'


def test_variants_of_the_store_and_of_self_attention(project):
    Path("t.toml").write_text(
        f'{SHARED}scales = [3]\n[stored]\n[larger]\n{ENCODER}model = "updown"\n'
        f'[tuned]\n{ENCODER}blocks = "2:2"\nmodel = "relation"\n'
    )
    result = ok("ablate", "t.toml", "--seeds", 1, "--images", "images")
    assert [row["variant"] for row in result["variants"]] == ["stored", "larger", "tuned"]
    for row in result["variants"]:
        assert ok("eval", "--run", f"runs/ablate/{row['variant']}/seed-0")["overall"] == row["mean"]
    assert Path("runs/ablate/tuned/seed-0/cache.zarr").exists()
    assert "size: has 40" in refused(
        "eval", "--run", "runs/ablate/larger/seed-0", "--features", "features.zarr"
    )


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('features = "none.zarr"', "no feature store"),
        ('model = "updown"\ntop_k = 3', "would ignore top_k"),
        (f'{ENCODER}blocks = "2:9"', "no block 9"),
        ('splits = ["train", "val"]', "is trained on"),
    ],
)
def test_every_variant_is_checked_before_the_first_is_trained(project, last, message):
    Path("t.toml").write_text(f"{SHARED}[first]\n[last]\n{last}")
    said = refused("ablate", "t.toml", "--images", "images")
    assert "Variant 'last'" in said
    assert message in said
    assert not Path("runs").exists()


def test_features_that_are_not_the_papers_are_named_before_training(project):
    Path("t.toml").write_text(f"{SHARED}scales = [3]\n[only]")
    said = invoke("ablate", "t.toml", "--seeds", 1, "--preset", "relation").stderr
    assert said.index("not the paper's") < said.index("Training")


def test_the_second_papers_tables_are_its_presets():
    variants = load_table("attention2", "updown-34", Asked(), None)
    beta = variants[-1]
    assert (variants[0].tunes, beta.tunes, beta.published) == (False, True, 58.35)
    assert (beta.encoder["backbone"], beta.asked.attention.blocks) == ("resnet152", "3:2,18,36")
    assert (beta.asked.model.model, beta.asked.recipe.optimizer) == ("updown", "adamax")
