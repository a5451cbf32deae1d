"""`fit` learns from the pictures in the folders given, now, with the model that was asked for."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.fitting import candidates
from pipeline.fitting.candidates import Fitting
from pipeline.runs.folder import open_run
from tests.support.project import COLORS, invoke, ok, picture, refused, settings, write_project

IMAGES = ("--images", "images")


@pytest.fixture
def fit(tmp_path, tiny, monkeypatch):
    write_project(tmp_path, 15)
    monkeypatch.setattr(candidates, "PARTS", 2)  # for speed
    small = settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=8, epochs=1)
    return ("fit", "--weights", tiny["siglip"], *small)


def answers(run="runs/default"):
    found = pipeline.load_run(run).ask(picture(0), "What color is it?")
    return {answer.answer: answer.probability for answer in found}


def stores():
    return sorted(re.sub(r"-[0-9a-f]{8}", "", path.stem) for path in Path("runs").glob("*.zarr"))


def stop_after(count, monkeypatch):
    train, calls = Fitting._train, iter(range(count))

    def stopping(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(Fitting, "_train", stopping)


def test_a_subfolder_with_the_same_names_gives_its_own_pictures(fit):
    ok(*fit, *IMAGES)
    Path("images/fixed").mkdir()
    for number in range(15):
        picture(100 + number, list(COLORS.values())[(number + 1) % 3]).save(
            f"images/fixed/{number}.png"
        )
    assert "another --run" in refused(*fit, "--images", "images/fixed")
    assert ok("eval")["overall"] == ok("eval", *IMAGES)["overall"]  # the refusal changed nothing
    ok(*fit, "--images", "images/fixed", "--run", "runs/fixed")
    ok(*fit, "--images", "images/fixed", "--run", "fresh/run")
    assert answers("runs/fixed") == pytest.approx(answers("fresh/run"), abs=1e-4)
    assert answers("runs/fixed") != pytest.approx(answers(), abs=1e-4)
    trained = ("eval", "--run", "runs/fixed", "--split", "train")
    assert ok(*trained)["trained_on_images"] == 6
    assert ok(*trained, *IMAGES)["trained_on_images"] == 0


def test_deleted_pictures_are_neither_learnt_nor_scored(fit):
    ok(*fit, *IMAGES)
    for number in (3, 12):
        Path(f"images/{number}.png").unlink()
    assert "--skip-missing" in refused(*fit, *IMAGES, "--run", "runs/new")
    fitted = ok(*fit, *IMAGES, "--run", "runs/new", "--skip-missing")
    scored = ok("eval", "--run", "runs/new")
    assert (scored["questions"], scored["overall"]) == (15, fitted["overall"])
    assert ok("eval", "--run", "runs/new", "--split", "train")["images"] == 5
    assert ok("eval")["questions"] == 18  # the earlier run keeps its own


def test_other_folders_with_the_same_pictures_compute_nothing(fit):
    ok(*fit, *IMAGES)
    for number in range(15):
        Path("a" if number % 2 else "b").mkdir(exist_ok=True)
        shutil.copy(f"images/{number}.png", "a" if number % 2 else "b")
    assert "--images once for each" in refused(*fit, "--images", "a", "--run", "runs/two")
    said = invoke(*fit, "--images", "a", "--images", "b", "--run", "runs/two")
    assert said.exit_code == 0, said.stderr
    assert "Extracting" not in said.stderr
    assert stores() == ["siglip"]
    assert answers("runs/two") == answers()


def test_a_picture_that_fails_in_decoding_is_named_and_can_be_skipped(fit):
    whole = Path("images/12.png").read_bytes()
    Path("images/12.png").write_bytes(whole[: len(whole) // 2])
    said = refused(*fit, *IMAGES).splitlines()[-1]
    assert "12.png (" in said and "--skip-missing" in said
    ok(*fit, *IMAGES, "--skip-missing")
    for source in ((), IMAGES):
        assert ok("eval", "--split", "train", *source)["left_out"] == 3


def test_plain_fit_keeps_blip_unless_adding_it_was_given_up(fit, tiny, monkeypatch):
    plain, best = ok(*fit, *IMAGES), (*fit, *IMAGES, "--blip-weights", tiny["blip"])
    with monkeypatch.context() as patch:
        stop_after(4, patch)
        assert invoke(*best).exit_code == 130
    assert ok("eval")["finished"]
    assert ok(*fit, *IMAGES)["candidates"] == plain["candidates"]
    both, before = ok(*best), answers()
    assert sum("blip" in one["run"] for one in both["candidates"]) >= 2
    assert ok(*fit, *IMAGES)["candidates"] == both["candidates"]
    assert ok("fit", *fit[3:], *IMAGES)["candidates"] == both["candidates"]  # and its --weights
    assert answers() == before


def test_members_that_trained_on_are_never_used_under_the_old_blend(fit, monkeypatch):
    ok(*fit, *IMAGES)
    longer = (*fit, *IMAGES, "--set", "epochs=3")
    with monkeypatch.context() as patch:
        stop_after(2, patch)
        assert invoke(*longer).exit_code == 130
    for command in (["eval"], ["pack", "--output", "x.vqa"], ["ask", "images/0.png", "What?"]):
        assert "unfinished" in refused(*command)
    assert ok(*longer)["overall"] == ok("eval")["overall"]


def test_an_int8_run_continues_beside_another_machines_store(fit):
    before = ok(*fit, *IMAGES, "--precision", "int8")["overall"]
    shutil.rmtree(own := next(Path("runs").glob("*.zarr")))
    ok("extract", *IMAGES, *fit[1:3], "--features", own)
    assert ok(*fit, *IMAGES)["overall"] == before


def test_each_precision_and_range_gets_its_own_store(fit):
    ok(*fit, *IMAGES, "--precision", "int8")
    ok(*fit, *IMAGES, "--run", "runs/plain")
    assert stores() == ["siglip", "siglip-int8"]
    assert open_run(Path("runs/plain")).first.manifest.identity.precision != "int8"
    assert "another --run" in refused(*fit, *IMAGES, "--precision", "int8", "--run", "runs/plain")
    for name, most in (("dim", 1000), ("bright", 60000)):
        Path(name).mkdir()
        for number in range(15):
            values = np.random.default_rng(number).integers(0, most, (32, 32), np.uint16)
            Image.fromarray(values).save(f"{name}/{number}.png")
        ok(*fit, "--images", name, "--run", f"runs/{name}")
    ok(*fit, "--images", "dim", "--run", "runs/window", "--range", "100,500")
    spans = [
        open_run(Path("runs", name)).first.manifest.identity.range
        for name in ("dim", "bright", "window")
    ]
    assert spans == [(0, 1023), (0, 65535), (100, 500)]


@pytest.mark.parametrize("lost", ["store", "member", "question-only", "list"])
def test_repeating_fit_mends_what_was_deleted(fit, lost):
    scored, before = ok(*fit, *IMAGES)["overall"], answers()
    run = open_run(Path("runs/default")).first
    if lost == "list":
        Path("runs/default/index.parquet").write_text("damaged")
    else:
        gone = {"store": run.store, "member": run.path}.get(lost, run.path.with_name(lost))
        shutil.rmtree(gone)
    said = invoke("report").stderr if lost == "question-only" else refused("eval")
    assert "`pipeline fit`" in said and "pipeline train" not in said and "extract" not in said
    ok(*fit, *IMAGES)
    assert (ok("eval")["overall"], answers()) == (scored, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--folds", 99), "Change --folds"),
        (("--set", "splits=a,b"), "has no split 'a'"),
        (("--range", "5"), "Cannot read the range"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(fit, options, message):
    assert message in refused(*fit, *IMAGES, *options)
    assert not Path("runs").exists()


def test_refusals_of_an_existing_run_speak_of_fits_own_options(fit, tiny):
    ok(*fit, *IMAGES)
    assert "The run runs/default has other settings:\n  seed: has 0, asked for 1\n" in refused(
        *fit, *IMAGES, "--seed", 1
    )
    assert "runs/default has other" in refused(*fit, *IMAGES, "--set", "dropout=0.01")
    assert "other weights" in refused("fit", *fit[3:], *IMAGES, "--weights", tiny["dinov2"])
    Path("runs/default/report.html").write_text("my notes")
    said = refused(*fit, *IMAGES)
    assert "--output" not in said and "remove the file" in said
    Path("runs/default/report.html").unlink()
    ok(*fit, *IMAGES)


def test_the_advice_for_new_pictures_works_in_eval_and_in_report(fit):
    ok(*fit, *IMAGES)
    Path("new").mkdir()
    picture(99).save("new/x.png")
    Path("new/extra.csv").write_text("image,question,answer\nx.png,What color is it?,red\n")
    data = ("--data", "new/extra.csv")
    assert "--images DIR" in refused("eval", *data)
    scored = ok("eval", *data, "--images", "new")
    assert "--images DIR" in refused("report", *data)
    assert ok("report", *data, "--images", "new")["overall"] == scored["overall"]


def test_a_held_out_split_is_not_dealt_again_from_changed_pictures(fit):
    for name in ("val.csv", "test.csv"):
        Path(name).unlink()
    scored = ok(*fit, *IMAGES)["overall"]
    assert ok("eval", *IMAGES)["overall"] == scored
    Path("small").mkdir()
    for file in Path("images").iterdir():
        Image.open(file).reduce(2).save(Path("small", file.name))
    assert "cannot be made again" in refused("eval", "--images", "small")


def test_other_pictures_get_their_own_results_file(fit):
    ok(*fit, *IMAGES)
    shutil.copytree("images", "other")
    own = ok("eval")["results"]
    assert ok("eval", "--images", "other")["results"] == own
    picture(99).save("other/3.png")
    assert ok("eval", "--images", "other")["results"] != own


def test_a_pack_is_scored_against_the_runs_own_column(fit):
    for name in ("train.csv", "val.csv", "test.csv"):
        heading, *rows = Path(name).read_text().splitlines()
        moved = [",none,".join(row.rsplit(",", 1)) for row in rows]
        Path(name).write_text("\n".join([f"{heading},fixed", *moved]))
    ok(*fit, *IMAGES, "--columns", "answer=fixed")
    ok("pack", "--output", "model.vqa")
    scored = ok("eval", "--split", "test")["overall"]
    assert ok("eval", "--run", "model.vqa", "--split", "test", *IMAGES)["overall"] == scored > 0


def test_a_run_takes_the_range_that_its_store_gains(fit):
    ok(*fit, *IMAGES)
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32) * 60).save("images/0.png")
    ok(*fit, *IMAGES)
    assert open_run(Path("runs/default")).first.manifest.identity.range == (0, 65535)
    assert "range: has 0,65535, asked for 0,4095" in refused(*fit, *IMAGES, "--range", "0,4095")


def test_lost_encoder_files_and_candidates_lead_to_no_other_model(fit, tiny):
    best = (*fit, *IMAGES, "--blip-weights", tiny["blip"])
    ok(*best)
    before, folder = answers(), Path("runs/default/candidates")
    for file in folder.glob("*/backbone.safetensors"):
        file.unlink()
    ok("fit", *fit[3:], *IMAGES)
    assert answers() == before
    for candidate in folder.glob("blip*"):
        shutil.rmtree(candidate)
    assert "--blip-weights" in refused(*fit, *IMAGES)
    ok(*best)
    assert answers() == before


def test_a_run_that_was_handed_over_makes_its_store_beside_itself(fit, monkeypatch):
    ok("fit", *fit[3:], *IMAGES, "--weights", fit[2].with_name("dinov2"))
    for name in ("images", "runs/default"):
        shutil.copytree(name, Path("theirs", name))
    shutil.copy("train.csv", "theirs"), shutil.copy("val.csv", "theirs")
    shutil.rmtree("runs")
    monkeypatch.chdir("theirs")
    names = [Path(row["run"]).name for row in ok("fit", *fit[3:], *IMAGES)["candidates"]]
    assert (names[0], len(stores()), Path("../runs").exists()) == ("dinov2-glimpses-1", 1, False)


def test_a_fold_of_train_and_val_can_be_scored(fit):
    pooled = ok(*fit, *IMAGES, "--folds", 2)["folds"][0]
    assert ok("eval", "--run", pooled["run"])["overall"] == pooled["overall"]
