"""A trained run as the one predictor: over a store's features, or over pictures themselves."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.images import BadImageError, pixels_of
from pipeline.encoders.sources import read_image
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.questions.table import TEXTS
from pipeline.questions.tokens import question_problem
from pipeline.runs.answering import Voice, batch_limits, plan_for, score_batches
from pipeline.runs.examples import Examples
from pipeline.runs.explanation import Answer, Explanation, Picture, explanations
from pipeline.runs.folder import Run, Saved
from pipeline.runs.frozen import Frozen
from pipeline.runs.pack import read_pack
from pipeline.runs.sources import Encoded, Images, Source
from pipeline.runs.trust import require_trust
from pipeline.runs.weights import backbone_weights, best_model
from pipeline.scoring.answer_text import answer_class
from pipeline.store.coding import Coded, encode
from pipeline.system.console import silenced
from pipeline.system.devices import choose_device
from pipeline.system.prefetch import map_tensors

Choices = Sequence[str] | Sequence[Sequence[str]] | None
PICTURES_TOGETHER = 4
UNSEEN = Coded(torch.empty(0), None)  # the features for a model that does not look


class Seen(NamedTuple):
    """One picture, ready for any number of questions: its features under each of the encoders."""

    features: tuple[Coded, ...]


class TrainedRun:
    """A run's best model, or a weighted sum of several. It needs nothing outside the run."""

    def __init__(
        self,
        members: Sequence[tuple[Saved, float]],
        device: torch.device,
        temperature: float | None = None,
        trust_code: bool = False,
    ) -> None:
        """Without a `temperature`, that of the first member calibrates the probabilities."""
        self.members, self.device = members, device
        for run, _ in members:
            require_trust(run.path, run.manifest.model.model, trust_code)
        self.models, temperatures = zip(
            *(best_model(run, device) for run, _ in members), strict=True
        )
        self.temperature: float = temperature or temperatures[0]
        shared: dict[str, Any] = {}
        self.frozen = [Frozen(run, device, shared) for run, _ in members]
        self.network, self.vocabulary = self.models[0], self.frozen[0].vocabulary

    @classmethod
    def of(cls, run: Run, device: torch.device, trust_code: bool = False) -> "TrainedRun":
        return cls(
            run.members, device, run.average.temperature if run.average else None, trust_code
        )

    def voices(
        self, table: pa.Table, sources: Sequence[tuple[Images, Source, Sequence[Path]]]
    ) -> list[Voice]:
        """`sources` has each member's pictures, their features, and its folders for caches."""
        parts = zip(self.models, self.frozen, self.members, sources, strict=True)
        voices: list[Voice] = []
        for model, frozen, (_, weight), (images, source, folders) in parts:
            like = [voice.examples for voice in voices]
            voices.append(
                Voice(model, Examples(table, images, source, frozen, folders, like), weight)
            )
        return voices

    def explain_rows(self, voices: Sequence[Voice], rows: NDArray, top: int) -> list[Explanation]:
        explained: dict[int, Explanation] = {}
        with closing(
            score_batches(voices, self.device, plan_for(voices, self.device, rows))
        ) as all_:
            for scored in all_:
                found = explanations(scored, voices, self.temperature, top)
                explained |= zip(scored.rows.tolist(), found, strict=True)
        return [explained[row] for row in rows.tolist()]

    @cached_property
    def specs(self) -> list[Extraction]:
        """The members' distinct encoders."""
        found: list[Extraction] = []
        for run, _ in self.members:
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
        looking = [run for run, _ in self.members if run.manifest.model.image]
        users = ([run for run in looking if run.manifest.identity == spec] for spec in self.specs)
        return [
            Encoder(spec, backbone_weights(runs[0]), self.device) if runs else None
            for spec, runs in zip(self.specs, users, strict=True)
        ]

    def see(self, pictures: Sequence[Picture | bytes]) -> list[Seen | str]:
        """Each picture's features, rounded as in a store; or the reason why it cannot be used."""
        specs, results = self.specs, list[Seen | str]()
        for start in range(0, len(pictures), PICTURES_TOGETHER):
            decoded = [_decoded(one, specs) for one in pictures[start : start + PICTURES_TOGETHER]]
            good = [pixels for pixels in decoded if not isinstance(pixels, str)]
            coded = map(_coded, self.encoders, zip(*good, strict=True)) if good else ()
            seen = map(Seen, zip(*coded, strict=True))
            results += [pixels if isinstance(pixels, str) else next(seen) for pixels in decoded]
        return results

    def answer(
        self,
        seen: Sequence[Seen],
        questions: Sequence[str],
        choices: Sequence[Sequence[str]] | None = None,
        top: int = 5,
    ) -> list[Explanation]:
        """For pairs that have been checked. Repeat one `Seen` for questions on one picture."""
        if not questions:
            return []
        keys, listed = [str(id(one)) for one in seen], choices or [[]] * len(questions)
        listed = [*map(_once_each, listed)]
        images = Images.of(keys, keys, np.arange(len(keys)))
        table = pa.table({"question": questions, "choices": pa.array(listed, TEXTS)})
        sources = []
        for run, _ in self.members:
            at = self.specs.index(run.manifest.identity)  # type: ignore[arg-type]
            sources.append((images, Encoded({str(id(s)): s.features[at] for s in seen}), ()))
        with silenced():
            return self.explain_rows(self.voices(table, sources), np.arange(len(keys)), top)

    @overload
    def ask(  # type: ignore[overload-overlap]
        self, image: Picture, question: str, top: int = ..., choices: Choices = ...
    ) -> list[Answer]: ...

    @overload
    def ask(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = ...,
        choices: Choices = ...,
    ) -> list[list[Answer]]: ...

    def ask(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = 5,
        choices: Choices = None,
    ) -> list[Answer] | list[list[Answer]]:
        """The best answers, best first. Given a list of either, one such list for each pair."""
        answers = [explained.answers for explained in self.explain(image, question, top, choices)]
        return answers[0] if _is_picture(image) and isinstance(question, str) else answers

    def explain(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        top: int = 5,
        choices: Choices = None,
    ) -> list[Explanation]:
        """One explanation for each pair. A single image or question goes with all the others."""
        explained = {}
        for row, outcome in self._outcomes(image, question, top, choices):
            if outcome.error:
                raise PipelineError(outcome.error)
            explained[row] = outcome
        return [explained[row] for row in sorted(explained)]

    def predict(
        self,
        image: Picture | Sequence[Picture],
        question: str | Sequence[str],
        choices: Choices = None,
    ) -> list[dict[str, Any]]:
        """As `ask`, but a bad picture or question only marks its own row."""
        rows = {row: found.as_row() for row, found in self._outcomes(image, question, 2, choices)}
        return [rows[row] for row in sorted(rows)]

    def _outcomes(
        self, image: Any, question: str | Sequence[str], top: int, choices: Choices
    ) -> Iterator[tuple[int, Explanation]]:
        """Picture by picture, so that each is encoded once and few are held."""
        pictures, questions, listed = _pairs(image, question, choices)
        rows_of: dict[object, list[int]] = {}
        for row, (picture, text) in enumerate(zip(pictures, questions, strict=True)):
            if problem := question_problem(text):
                yield row, Explanation(text, error=f"Cannot ask '{text[:60]}': {problem}.")
            else:
                same = id(picture) if isinstance(picture, Image.Image) else os.fspath(picture)
                rows_of.setdefault(same, []).append(row)
        groups, step = list(rows_of.values()), batch_limits(self.network, self.device)[1]
        for some in (groups[start : start + step] for start in range(0, len(groups), step)):
            seen_by: dict[int, Seen] = {}
            for rows, seen in zip(some, self.see([pictures[r[0]] for r in some]), strict=True):
                if isinstance(seen, Seen):
                    seen_by |= dict.fromkeys(rows, seen)
                    continue
                error = f"Cannot use the image {pictures[rows[0]]}: {seen}."
                yield from ((row, Explanation(questions[row], error=error)) for row in rows)
            asked = ([questions[row] for row in seen_by], [listed[row] for row in seen_by])
            yield from zip(seen_by, self.answer([*seen_by.values()], *asked, top), strict=True)


def _once_each(choices: Sequence[str]) -> list[str]:
    """A choice that is given twice would have its probability halved."""
    spellings: dict[str, str] = {}
    for choice in choices:
        spellings.setdefault(answer_class(choice), choice)
    return list(spellings.values())


def _is_picture(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def _pairs(image: Any, question: Any, choices: Any) -> tuple[list[Any], list[str], list[list[str]]]:
    pictures = [image] if _is_picture(image) else list(image)
    questions = [question] * len(pictures) if isinstance(question, str) else list(question)
    pictures *= len(questions) if _is_picture(image) else 1
    if len(pictures) != len(questions):
        raise PipelineError(f"Got {len(pictures)} images for {len(questions)} questions.")
    listed = [] if choices is None else list(choices)
    if not any(isinstance(one, list | tuple) for one in listed):  # one list for every pair
        listed = [listed] * len(questions)
    if isinstance(choices, str) or len(listed) != len(questions):
        raise PipelineError("Give one list of choices, or one such list for each question.")
    return pictures, questions, [[str(choice) for choice in one or ()] for one in listed]


def _decoded(picture: Picture | bytes, specs: Sequence[Extraction]) -> list[NDArray] | str:
    try:
        given = picture if isinstance(picture, bytes | Image.Image) else read_image(Path(picture))
        return [pixels_of(given, spec) for spec in specs]
    except BadImageError as error:
        return str(error)


def rounded(features: torch.Tensor, spec: Extraction) -> list[Coded]:
    """Each picture's features, as a store would keep them."""
    return list(map_tensors(torch.Tensor.cpu, encode(features, spec.storage)).split(1))


def _coded(encoder: Encoder | None, pixels: Sequence[NDArray]) -> list[Coded]:
    return rounded(encoder(np.stack(pixels)), encoder.spec) if encoder else [UNSEEN] * len(pixels)


def load_run(
    path: str | os.PathLike[str], device: str = "auto", trust_code: bool = False
) -> TrainedRun:
    """From a run's folder, or from the file that `pack` wrote."""
    if not Path(path).is_file():
        return TrainedRun.of(Run(Path(path)), choose_device(device), trust_code)
    members, temperature = read_pack(Path(path))
    return TrainedRun(members, choose_device(device), temperature, trust_code)
