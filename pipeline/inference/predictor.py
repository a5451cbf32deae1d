"""A trained run as the one predictor: over a store's features, or over pictures themselves."""

import copy
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from pipeline.data.examples import Examples
from pipeline.data.frozen import Frozen
from pipeline.data.images import Encoded, FeatureSource, Images
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference import arguments, familiarity
from pipeline.inference.answering import batch_limits, plan_for, score_batches
from pipeline.inference.arguments import Choices, Picture, Question
from pipeline.inference.encoding import Features, encode_pictures
from pipeline.inference.evidence import as_seen, chances, covered_copies, drops, encoded, shares
from pipeline.inference.explanation import Answers, Explanation, explanations, picture_in
from pipeline.inference.replies import unfamiliar_note
from pipeline.models.ensemble import Ensemble
from pipeline.pictures.decoding import Job
from pipeline.questions.table import TEXTS
from pipeline.runs.folder import FAMILIARITY, Saved, SavedModel, open_run
from pipeline.runs.pack import read_pack
from pipeline.runs.trust import require_trust
from pipeline.runs.weights import backbone_weights, best_model
from pipeline.system.console import say, silenced
from pipeline.system.devices import choose_device, without_tf32


class TrainedRun:
    """A run's best model, or a weighted sum of several. It needs nothing outside the run."""

    def __init__(
        self, saved: SavedModel[Saved], device: torch.device, trust_code: bool = False
    ) -> None:
        self.saved, self.members, self.device = saved, saved.members, device
        for run in saved.members:
            require_trust(run.path, run.manifest.model.model, trust_code)
        models, temperatures = zip(*(best_model(run, device) for run in saved.members), strict=True)
        # Training fits one on val. A run that trained on val, or is of format 1 or 2, has none.
        temperature = saved.temperature or temperatures[0]
        binary = saved.first.manifest.recipe.loss == "binary"
        self.ensemble = Ensemble(models, saved.weights, temperature, binary, saved.closed)
        shared: dict[str, Any] = {}
        self._factors: NDArray | None = None
        self.frozen = [Frozen(run, device, shared) for run in saved.members]
        self.vocabulary, self.calibrated = self.frozen[0].vocabulary, self.ensemble.calibrated
        self.is_sum = saved.temperature is not None
        self.familiarity, encoder = saved.own(FAMILIARITY)
        seeing = [
            familiarity.encoder_of(m.manifest.identity, m.manifest.model) for m in self.members
        ]
        if encoder not in seeing:  # `fit` was stopped just after it had chosen other members
            self.familiarity = {}
        #: The member whose view of the inputs `familiarity` is about.
        self.familiar_member = seeing.index(encoder) if self.familiarity else 0

    def inputs(
        self, table: pa.Table, sources: Sequence[tuple[Images, FeatureSource, Sequence[Path]]]
    ) -> list[Examples]:
        """`sources` has each member's pictures, their features, and its folders for caches."""
        inputs: list[Examples] = []
        for frozen, (images, source, folders) in zip(self.frozen, sources, strict=True):
            inputs.append(Examples(table, images, source, frozen, folders, inputs))
        if self._factors is not None:
            for examples, factor in zip(inputs, self._factors, strict=True):
                examples.factors = np.full(len(examples), factor)
        return inputs

    def reweighted(self, factors: NDArray) -> TrainedRun:
        """The same networks, with each member's weight times its factor."""
        other = copy.copy(self)
        other._factors, other.encoders = factors, self.encoders
        return other

    def explain_rows(
        self, inputs: Sequence[Examples], rows: NDArray, top: int
    ) -> list[Explanation]:
        model, explained = self.ensemble, dict[int, Explanation]()
        plan = plan_for(model, inputs, self.device, rows)
        with closing(score_batches(model, inputs, self.device, plan)) as batches:
            for scored in batches:
                found = explanations(scored, model, inputs[0], top)
                explained |= zip(scored.rows.tolist(), found, strict=True)
        own: dict[str, Any] = {"calibrated": self.calibrated, "is_sum": self.is_sum}
        if self.is_sum:  # one member's maps would not show what moved the answer
            own |= dict.fromkeys(("attention", "word_weights", "related"))
        return [
            explained[row]._replace(unfamiliar=kinds, **own)
            for row, kinds in zip(rows.tolist(), self.unfamiliar(inputs, rows), strict=True)
        ]

    def unfamiliar(self, inputs: Sequence[Examples], rows: NDArray) -> list[list[str]]:
        return familiarity.unfamiliar(self.familiarity, inputs[self.familiar_member], rows)

    def info(self) -> dict[str, Any]:
        """What `pipeline info --json` prints."""
        from pipeline.inference.info import describe

        return describe(self.saved)

    @cached_property
    def specs(self) -> list[Extraction]:
        """The members' distinct encoders."""
        found: list[Extraction] = []
        for run in self.members:
            if not isinstance(spec := run.manifest.identity, Extraction):
                raise PipelineError(
                    f"{run.path} was trained on imported features, so it has no network to see a "
                    "new picture with. Import that picture's features, and use `pipeline eval`."
                )
            found += [spec] * (spec not in found)
        return found

    @cached_property
    def encoders(self) -> list[Encoder | None]:
        """One for each of `specs`; None where no member looks at the picture."""
        looking = [run for run in self.members if run.manifest.model.image]
        users = ([run for run in looking if run.manifest.identity == spec] for spec in self.specs)
        return [
            Encoder(spec, backbone_weights(runs[0]), self.device) if runs else None
            for spec, runs in zip(self.specs, users, strict=True)
        ]

    def encode(self, pictures: Sequence[Job]) -> Generator[Features | str]:
        """In order: each picture's features, or why it cannot be used."""
        return encode_pictures(pictures, self.specs, self.encoders)

    def answer(self, asked: Sequence[tuple[Features, Question]], top: int) -> list[Explanation]:
        """Questions that are given one and the same `Features` share the work on them."""
        refusals = [self.frozen[0].refusal(question.choices) for _, question in asked]
        if any(refusals):
            each = list(zip(asked, refusals, strict=True))
            rest = iter(self.answer([one for one, refusal in each if not refusal], top))
            return [self._failed(q.text, why) if why else next(rest) for (_, q), why in each]
        if not asked:
            return []
        keys = [str(id(features)) for features, _ in asked]
        images, sources = Images.of(keys, keys, np.arange(len(keys))), []
        texts, choices = zip(*(question for _, question in asked), strict=True)
        table = pa.table({"question": texts, "choices": pa.array(choices, TEXTS)})
        for run in self.members:
            at = self.specs.index(run.manifest.identity)  # type: ignore[arg-type]
            sources.append((images, Encoded({str(id(f)): f[at] for f, _ in asked}), ()))
        with silenced():
            return self.explain_rows(self.inputs(table, sources), np.arange(len(keys)), top)

    def answer_by_picture[Key](
        self, pictures: Sequence[Job], questions: Iterable[Iterable[tuple[Key, Question]]], top: int
    ) -> Generator[tuple[Key, Explanation]]:
        """The one loop over new pictures: each is encoded once, and only a few are held.

        `questions` has each picture's in turn, under the keys that their answers come back with.
        """
        most_questions, most_pictures = batch_limits(self.ensemble, self.device)
        if self.device.type == "cpu":  # the encoder's threads work only a few batches ahead
            most_pictures = min(most_pictures, 4 * torch.get_num_threads())
        keys, held = list[Key](), list[tuple[Features, Question]]()

        def flush() -> Iterable[tuple[Key, Explanation]]:
            answered = list(zip(keys, self.answer(held, top), strict=True))
            keys.clear()
            held.clear()
            return answered

        with closing(self.encode(pictures)) as stream:
            each = zip(pictures, stream, questions, strict=True)
            for count, (picture, features, asked) in enumerate(each, 1):
                for key, question in asked:
                    if isinstance(features, str):
                        error = f"Cannot use the image {picture.name}: {features}."
                        yield key, self._failed(question.text, error)
                        continue
                    keys.append(key)
                    held.append((features, question))
                    if len(held) >= most_questions:
                        yield from flush()
                if count % most_pictures == 0:
                    yield from flush()
        yield from flush()

    def answer_rows(
        self,
        pictures: Sequence[Job],
        picture_of: Iterable[int],
        questions: Iterable[object],
        choices: Iterable[object],
        top: int = 2,
    ) -> Generator[tuple[int, Explanation]]:
        """Each row's number and answers, or its `error`; in the order of `pictures`, not of rows.

        `picture_of` gives each row's place among `pictures`. Those that no row has are not read.
        """
        asked: dict[int, list[tuple[int, Question]]] = {}
        for row, (at, text, listed) in enumerate(zip(picture_of, questions, choices, strict=True)):
            try:
                question = arguments.checked(text, listed)
            except PipelineError as error:
                yield row, self._failed(str(text), str(error))
            else:
                asked.setdefault(at, []).append((row, question))
        used = sorted(asked)
        yield from self.answer_by_picture([pictures[at] for at in used], map(asked.pop, used), top)

    def _failed(self, question: str, error: str) -> Explanation:
        return Explanation(question, error=error, calibrated=self.calibrated)

    @overload
    def ask(  # type: ignore[overload-overlap]
        self, image: Picture, question: str, top: int = ..., choices: Choices = ...
    ) -> Answers: ...

    @overload
    def ask(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = ...,
        choices: Choices = ...,
    ) -> list[Answers]: ...

    def ask(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = 5,
        choices: Choices = None,
    ) -> Answers | list[Answers]:
        """The best answers, best first. Given a list of either, one such list for each pair."""
        answers = []
        for explained in self.explain(image, question, top, choices, evidence=False):
            answers.append(Answers(explained.answers))
            answers[-1].unfamiliar = explained.unfamiliar
        if odd := [one.unfamiliar for one in answers if one.unfamiliar]:
            where = f"In {len(odd):,} of {len(answers):,} pairs, such as this: " * (
                len(answers) > 1
            )
            say(f"WARNING: {where}{unfamiliar_note(odd[0])}")
        is_one = arguments.is_one_picture(image) and arguments.is_one_question(question)
        return answers[0] if is_one else answers

    def explain(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = 5,
        choices: Choices = None,
        evidence: bool | None = None,
    ) -> list[Explanation]:
        """One explanation for each pair. A single image or question goes with all the others.

        `evidence` encodes each picture 17 more times. By default only a run of `fit` does that,
        since it has no other map.
        """
        if top < 1:
            raise PipelineError(f"`top` is the number of answers to give, so it cannot be {top}.")
        pictures, picture_of, texts, listed = arguments.pairs(image, question, choices)
        explained = {}
        answered = self.answer_rows(pictures, picture_of, texts, listed, top)
        with without_tf32(), closing(answered):
            for row, outcome in answered:
                if outcome.error:
                    raise PipelineError(outcome.error)
                explained[row] = outcome
            if (self.is_sum if evidence is None else evidence) and any(self.encoders):
                for at, rows in groupby([*explained], picture_of.__getitem__):
                    small = as_seen(picture_in(pictures[at], self.specs[0]), self.specs)
                    covered = encoded(self, covered_copies(small))
                    for row in rows:
                        checked = arguments.checked(texts[row], listed[row])
                        explained[row] = self._with_evidence(explained[row], checked, covered)
        return [explained[row] for row in sorted(explained)]

    def _with_evidence(
        self, found: Explanation, question: Question, covered: Sequence[Features]
    ) -> Explanation:
        lost = drops(chances(self, covered, question, found.answers[0].answer))
        attention = shares(lost) if found.is_sum else found.attention
        return found._replace(evidence=lost, attention=attention)

    def predict(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        choices: Choices = None,
        min_confidence: float = 0.0,
    ) -> list[dict[str, Any]]:
        """As `ask`, but a bad picture, question or choice only marks its own row."""
        self.check_min_confidence(min_confidence)
        answered = self.answer_rows(*arguments.pairs(image, question, choices))
        with without_tf32(), closing(answered):
            rows = {row: found.as_row(min_confidence) for row, found in answered}
        return [rows[row] for row in sorted(rows)]

    def check_min_confidence(self, least: float) -> None:
        if not 0 <= least <= 1:
            raise PipelineError("`min_confidence` takes a number from 0 to 1, such as 0.8 for 80%.")
        if least and not self.calibrated:
            raise PipelineError(
                "This run has no confidence to compare with a minimum, because it was not "
                "calibrated on held-out questions. Leave the minimum out, or train a new --run "
                "with val left out of its `splits`, as it is by default."
            )


def load_run(
    path: str | os.PathLike[str], device: str = "auto", trust_code: bool = False
) -> TrainedRun:
    """From a run's folder, or from the file that `pack` wrote."""
    saved = read_pack(Path(path)) if Path(path).is_file() else open_run(Path(path))
    return TrainedRun(saved, choose_device(device), trust_code)
