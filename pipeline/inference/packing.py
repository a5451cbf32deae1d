"""Making a pack, which takes its name only once it has answered as its run does."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pipeline.data.sketch import sketch_of
from pipeline.errors import PipelineError
from pipeline.inference.info import public_card
from pipeline.inference.predictor import TrainedRun
from pipeline.questions.choices import EARLIER
from pipeline.runs.folder import Run, SavedModel
from pipeline.runs.pack import read_pack, write_pack
from pipeline.system.console import say
from pipeline.system.outputs import check_output, writing
from pipeline.text.vocabulary import Vocabulary

SUBJECT = "a pack"
TOLERANCE = 1e-4  # in any answer's probability
QUESTIONS, WORDS = 12, 8
NEW_WORD = "marzipans"  # as a word and as a choice, it takes the paths for what was never trained


def make_pack(
    run: SavedModel[Run], path: Path, device: torch.device, trust_code: bool, new_choices: bool
) -> None:
    check_output(path, SUBJECT)
    original = TrainedRun(run, device, trust_code)
    # A model that was trained on multiple choice will meet new choices.
    new_choices = new_choices or run.first.manifest.answer_keys not in (None, EARLIER)
    with writing(path, SUBJECT) as partial:
        write_pack(run, partial, new_choices, sketch_of(run), public_card(run))
        saved = read_pack(partial)
        refuses_new = saved.first.refuses_new_choices
        questions, choices = probes(original.vocabulary, not refuses_new)
        expected = _probabilities(original, questions, choices)
        del original
        packed = TrainedRun(saved, device, trust_code=True)
        found = _probabilities(packed, questions, choices)
        gap = max(abs(expected.get(key, 0) - found.get(key, 0)) for key in expected | found)
        if not gap <= TOLERANCE:
            raise PipelineError(
                f"The pack would not answer as {run.path} does: a probability differs by "
                f"{gap:.2g}. Nothing was written. Hand over the run's folder, which answers alone."
            )
    say(f"Checked on {len(questions)} questions: the pack gives the run's probabilities.")
    if refuses_new:
        say("It refuses choices that were never training answers; --new-choices would score them.")


def probes(vocabulary: Vocabulary, new_choice: bool) -> tuple[list[str], list[list[str]]]:
    """Made of the run's own words, so that a run can be packed without its data."""
    words = np.random.default_rng(0).choice([*vocabulary.words[1:], NEW_WORD], (QUESTIONS, WORDS))
    questions = [
        f"{' '.join(word[:40] for word in some[: n + 1])}?" for n, some in enumerate(words.tolist())
    ]
    questions[-1] = f"{NEW_WORD} {questions[-1]}"
    return questions, [[]] * (QUESTIONS - 1) + [vocabulary.answers[:3] + [NEW_WORD] * new_choice]


def probe_picture() -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))


def _probabilities(
    model: TrainedRun, questions: list[str], choices: list[list[str]]
) -> dict[tuple[int, str], float]:
    patches, every = probe_picture(), len(model.vocabulary.answers) + 1
    return {
        (number, answer.answer): answer.probability
        for number, explained in enumerate(
            model.explain(patches, questions, every, choices, evidence=False)
        )
        for answer in explained.answers
    }
