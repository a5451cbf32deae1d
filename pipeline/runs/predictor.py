"""Answering questions. Validation, `eval` and `ask` all come through `answer_batch`."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.images import (
    BadImageError,
    decode,
    pixels_of,
    read_image,
    resized,
    upright_rgb,
)
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.models.grouping import Grouping, Words
from pipeline.models.network import Batch, Network, Output
from pipeline.questions.tokens import question_problem, tokenize
from pipeline.runs.examples import Examples, ordered_plan
from pipeline.runs.folder import Run
from pipeline.runs.weights import backbone_weights, best_weights, build_network, load_vocabulary
from pipeline.store.coding import encode
from pipeline.system.console import Progress
from pipeline.system.devices import choose_device
from pipeline.system.prefetch import prefetched

Picture = str | os.PathLike[str] | Image.Image


def batch_limits(network: Network, device: torch.device) -> tuple[int, int]:
    """The most questions, and the most images, to answer at once."""
    questions, images = (1024, 256) if device.type == "cuda" else (256, 32)
    images = max(1, images * 196 // max(196, math.prod(network.grid or ())))  # large maps
    return images if network.modulated else questions, images


def answer_batch(network: Network, batch: Batch, device: torch.device) -> Output:
    with torch.no_grad():
        return network.eval()(batch.to(device))


def predict(
    network: Network, examples: Examples, device: torch.device, share: slice = slice(None)
) -> NDArray[np.int64]:
    """The number of each question's best answer; -1 outside this process's `share` of batches."""
    plan = ordered_plan(examples.images.of_question, *batch_limits(network, device))[share]
    best, numbers = [], np.full(len(examples), -1)
    with (
        Progress("Answering", sum(map(len, plan)), "questions") as progress,
        closing(prefetched(examples.batch, plan, device)) as batches,
    ):
        for batch in batches:
            logits = answer_batch(network, batch, device).logits
            best.append(torch.where(logits.isfinite().all(1), logits.argmax(1), -1))
            progress.advance(len(logits))
    if plan:
        found = numbers[np.concatenate(plan)] = torch.cat(best).cpu().numpy()
        if (found < 0).any():
            raise PipelineError(
                "The model's scores are not finite. Train a new run with a lower "
                "--set learning_rate, or with --set precision=fp32."
            )
    return numbers


class Answer(dict):
    """`answer` and `probability`, as keys (the form that --json prints) and as attributes."""

    @property
    def answer(self) -> str:
        return self["answer"]

    @property
    def probability(self) -> float:
        return self["probability"]


class Explanation(NamedTuple):
    """The answers to one question, and where the model looked. None marks a part that it lacks."""

    question: str
    answers: list[Answer]
    words: list[str]
    attention: NDArray | None  # (rows, columns), summing to 1
    word_weights: dict[str, NDArray] | None  # for each scale, (words,)
    related: NDArray | None  # (rows, columns): the relations of the most attended location

    def plot(self, image: Picture, path: str | os.PathLike[str]) -> None:
        """Draw the maps over `image`, the picture that was asked about, into a file."""
        from pipeline.runs.plot import draw

        if (
            not isinstance(image, Image.Image)
            and Path(path).exists()
            and Path(path).samefile(image)
        ):
            raise PipelineError(f"The plot would replace the picture {image}. Choose another name.")
        draw(Path(path), open_picture(image), self)


class TrainedRun:
    """A run's best model. It needs nothing outside the run's folder."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device = run, device
        weights = best_weights(run)
        self.vocabulary = load_vocabulary(run)
        with torch.random.fork_rng([]):  # loading a run must not move a caller's random stream
            self.network = build_network(run, self.vocabulary, device)
        self.network.load_state_dict(weights)

    def predict(self, examples: Examples) -> list[str]:
        return [self.vocabulary.answers[n] for n in predict(self.network, examples, self.device)]

    @overload
    def ask(self, image: Picture, question: str, top: int = ...) -> list[Answer]: ...  # type: ignore[overload-overlap]

    @overload
    def ask(
        self, image: Picture | Sequence[Picture], question: str | Sequence[str], top: int = ...
    ) -> list[list[Answer]]: ...

    def ask(
        self, image: Picture | Sequence[Picture], question: str | Sequence[str], top: int = 5
    ) -> list[Answer] | list[list[Answer]]:
        """The best answers, best first. Given a list of either, one such list for each pair."""
        answers = [explained.answers for explained in self.explain(image, question, top)]
        return answers[0] if _is_picture(image) and isinstance(question, str) else answers

    def explain(
        self, image: Picture | Sequence[Picture], question: str | Sequence[str], top: int = 5
    ) -> list[Explanation]:
        """One explanation for each pair. A single image or question goes with all the others."""
        pictures: list[Picture] = [image] if _is_picture(image) else list(image)  # type: ignore[arg-type, list-item]
        questions = [question] * len(pictures) if isinstance(question, str) else list(question)
        pictures *= len(questions) if _is_picture(image) else 1
        if len(pictures) != len(questions):
            raise PipelineError(f"Got {len(pictures)} images for {len(questions)} questions.")
        for text in questions:
            if problem := question_problem(text):
                raise PipelineError(f"Cannot ask '{text[:60]}': {problem}.")
        numbers: dict[object, int] = {}
        sameness = (id(p) if isinstance(p, Image.Image) else os.fspath(p) for p in pictures)
        of_question = np.array([numbers.setdefault(key, len(numbers)) for key in sameness], int)
        explained: dict[int, Explanation] = {}
        for rows in ordered_plan(of_question, *batch_limits(self.network, self.device)):
            firsts = np.flatnonzero(np.diff(of_question[rows], prepend=-1))
            images = Grouping.of(np.diff(firsts, append=len(rows)))
            texts = [questions[row] for row in rows]
            batch = self._batch([pictures[row] for row in rows[firsts]], texts, images)
            explained |= zip(rows.tolist(), self.explain_batch(batch, texts, top), strict=True)
        return [explained[row] for row in range(len(questions))]

    def explain_batch(self, batch: Batch, questions: Sequence[str], top: int) -> list[Explanation]:
        manifest = self.run.manifest
        output = answer_batch(self.network, batch, self.device)
        logits = output.logits.float().cpu()
        # Binary cross-entropy learns each answer's own chance, so those need not sum to 1.
        chances = logits.sigmoid() if manifest.recipe.loss == "binary" else logits.softmax(1)
        ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :top].tolist()
        scales = [str(scale) for scale in manifest.model.scales] or ["mean"]
        grid, explained = self.network.grid or (-1, 1), []
        for at, question in enumerate(questions):
            words, attention, by_scale, related = tokenize(question), None, None, None
            if output.attention is not None:
                attention = output.attention[at].cpu().numpy().reshape(grid)
                if output.relations is not None:
                    image = at if self.network.modulated else int(batch.images.owner[at])
                    row = output.relations[image, int(attention.argmax())]
                    related = row.float().cpu().numpy().reshape(grid)
            if output.word_weights is not None:
                weights = output.word_weights[at, :, : len(words)].cpu().numpy()
                by_scale = dict(zip(scales, weights, strict=True))
            answers = [
                Answer(answer=self.vocabulary.answers[n], probability=float(chances[at, n]))
                for n in ranked[at]
            ]
            explained.append(Explanation(question, answers, words, attention, by_scale, related))
        return explained

    def _batch(self, pictures: Sequence[Picture], questions: list[str], images: Grouping) -> Batch:
        identity, words = self._extraction, Words.of(*self.vocabulary.encode(questions))
        pixels = np.stack([_pixels(picture, identity) for picture in pictures])
        if not self.network.uses_image:
            return Batch(words, images, None, None)
        # Through the store's rounding too, so that `ask` sees what `eval` sees.
        return Batch(words, images, encode(self._encoder(pixels), identity.storage), None)

    @property
    def _extraction(self) -> Extraction:
        if not isinstance(self.run.manifest.identity, Extraction):
            raise PipelineError(
                f"{self.run.path} was trained on imported features, so it has no network to see a "
                "new picture with. Import that picture's features, and use `pipeline eval`."
            )
        return self.run.manifest.identity

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._extraction, backbone_weights(self.run), self.device)


def _is_picture(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def open_picture(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return upright_rgb(picture)
    with _naming(picture):
        return decode(read_image(Path(picture)))


def _pixels(picture: Picture, identity: Extraction) -> NDArray:
    if isinstance(picture, Image.Image):
        return resized(upright_rgb(picture), identity.size)
    with _naming(picture):
        return pixels_of(read_image(Path(picture)), identity.size, identity.preprocessing)


@contextmanager
def _naming(picture: Picture) -> Iterator[None]:
    try:
        yield
    except BadImageError as error:
        raise PipelineError(f"Cannot use the image {picture}: {error}.") from None


def load_run(path: str | os.PathLike[str], device: str = "auto") -> TrainedRun:
    return TrainedRun(Run(Path(path)), choose_device(device))
