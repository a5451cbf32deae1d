"""Whatever happened to a project before, `fit` gives what a fresh copy of it would, or refuses
with advice that works."""

import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

import pipeline
from pipeline.fitting import api, candidates
from pipeline.training.loop import Trainer
from tests.support.project import COLORS, invoke, ok, picture, settings

FOLDERS = ("images", "images/fixed", "more")
numbers, folders = st.integers(0, 7), st.sampled_from(FOLDERS)


class Project(RuleBasedStateMachine):
    def __init__(self, root, tiny):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=root))
        self.options = ["--weights", tiny["siglip"], "--precision", "fp32", "--data", "all.csv"]
        self.options += settings(sentence_encoder=tiny["sentence_encoder"], classifier_width=8)
        self.options += settings(epochs=2, precision="fp32")
        self.labels, self.drawn, self.runs, self.skips = {}, 0, 0, False
        for folder in FOLDERS:
            Path(folder).mkdir()
        for number in range(6):
            self.draw("images", number)
            self.draw("images/fixed", number)
            self.label(number, list(COLORS)[number % 3])

    @initialize()
    def begin(self):
        ok(*self.command(["images"]))

    @rule(folder=folders, number=numbers)
    def draw(self, folder, number):
        """Adds a picture, or edits one."""
        self.drawn += 1
        picture(self.drawn, list(COLORS.values())[self.drawn % 3]).save(f"{folder}/{number}.png")

    @rule(folder=folders, number=numbers)
    def delete(self, folder, number):
        Path(folder, f"{number}.png").unlink(missing_ok=True)

    @rule(source=folders, number=numbers, target_=folders, renumbered=numbers)
    def move(self, source, number, target_, renumbered):
        if (file := Path(source, f"{number}.png")).exists():
            file.replace(Path(target_, f"{renumbered}.png"))

    @rule(number=numbers, color=st.sampled_from(list(COLORS)))
    def label(self, number, color):
        self.labels[number] = color
        rows = [f"{n}.png,What color is it?,{c}" for n, c in self.labels.items()]
        Path("all.csv").write_text("\n".join(["image,question,answer", *rows]))

    @rule(given=st.lists(folders, min_size=1, max_size=2), steps=st.integers(0, 5))
    def stop_fit(self, given, steps):
        close, left = Trainer._close_epoch, iter(range(steps))

        def stopping(trainer):
            if next(left, None) is None:
                raise KeyboardInterrupt
            close(trainer)

        self.runs += 1
        with patch.object(Trainer, "_close_epoch", stopping):
            assert invoke(*self.command(given)).exit_code in (0, 1, 130)

    def command(self, given):
        images = [word for folder in given for word in ("--images", folder)]
        skip = ["--skip-missing"] * self.skips
        return ["fit", *images, *self.options, *skip, "--run", f"runs/{self.runs}"]

    def outcome(self, given):
        """The model's answers and its score, after following whatever advice `fit` gives."""
        for _ in range(3):
            said = invoke(*self.command(given))
            if said.exit_code == 0:
                run = f"runs/{self.runs}"
                scored = ok("eval", "--run", run)
                answers = pipeline.load_run(run).ask(picture(0), "What color is it?")
                return {a.answer: a.probability for a in answers} | {"val": scored["overall"]}
            if "another --run" in said.stderr:
                self.runs += 1
            elif "--skip-missing" in said.stderr.splitlines()[-1]:
                self.skips = True
            else:  # the files themselves must be mended, as in a fresh project
                return said.stderr.splitlines()[-1].replace(str(Path.cwd()), "")
        raise AssertionError(f"The advice leads nowhere: {said.stderr}")

    @rule(given=st.lists(folders, min_size=1, max_size=2))
    def fit(self, given):
        found, fresh = self.outcome(given), Path(tempfile.mkdtemp(dir=".."), "copy")
        shutil.copytree(".", fresh, ignore=shutil.ignore_patterns("runs"))
        with chdir(fresh):
            expected = self.outcome(given)
        # A picture's features move in their last bit with the batch that it is in.
        assert found == (
            expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-4)
        )

    def teardown(self):
        self.fit(["images"])


def test_any_sequence_ends_as_a_fresh_project_does(tmp_path, tiny, monkeypatch):
    # For speed: two members, and no report.
    monkeypatch.setattr(candidates, "PARTS", 2)
    monkeypatch.setattr(api, "write_report", lambda *_: {"report": "", "advice": []})
    many = int(os.environ.get("SEQUENCES", 6))
    run_state_machine_as_test(
        lambda: Project(tmp_path, tiny),
        settings=hypothesis_settings(max_examples=many, stateful_step_count=10),
    )
