"""The answers to a question, and where the model looked."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image

from pipeline.data.examples import Examples
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.inference.answering import Scored, not_finite
from pipeline.inference.arguments import Picture, job_for
from pipeline.inference.replies import Outcome
from pipeline.models.ensemble import ABSENT, Ensemble
from pipeline.models.interface import Model, Output
from pipeline.pictures.decoding import Job
from pipeline.pictures.images import BadImageError, picture_of
from pipeline.pictures.sources import Reader, Source
from pipeline.questions.tokens import tokenize


class Answer(dict):
    """`answer` and `probability`, as keys (the form that --json prints) and as attributes."""

    @property
    def answer(self) -> str:
        return self["answer"]

    @property
    def probability(self) -> float:
        return self["probability"]


class Answers(list[Answer]):
    """Best first. If `unfamiliar` names the picture or the question, no probability holds."""

    unfamiliar: Sequence[str] = ()


class Explanation(NamedTuple):
    """None marks a part that the model lacks. With an `error`, there are no answers."""

    question: str
    answers: list[Answer] = []  # noqa: RUF012
    words: list[str] = []  # noqa: RUF012
    attention: NDArray | None = None  # (rows, columns), summing to 1
    word_weights: dict[str, NDArray] | None = None  # for each scale, (words,)
    related: NDArray | None = None  # (rows, columns): the most attended location's relations
    unknown_words: Sequence[str] = ()  # which the model read as nothing
    unscored: Sequence[str] = ()  # choices that the run has no way to score
    error: str | None = None
    spec: Extraction | None = None  # how the picture was decoded
    calibrated: bool = True  # whether the probabilities were fitted to held-out questions
    unfamiliar: Sequence[str] = ()  # the picture or the question, if unlike those trained on
    evidence: NDArray | None = None  # (4, 4): the best answer's loss in probability, if covered
    is_sum: bool = False  # as `fit` makes. `attention` is then `evidence`, as shares

    @property
    def outcome(self) -> Outcome:
        scored = [answer for answer in self.answers if answer.answer not in self.unscored]
        best, second, *_ = [*scored, Answer(), Answer()]
        ranked = best.get("answer"), best.get("probability"), second.get("answer")
        return Outcome(*ranked, self.error, " ".join(self.unfamiliar))

    def as_row(self, min_confidence: float = 0.0) -> dict[str, Any]:
        return self.outcome.as_row(min_confidence, self.calibrated)

    def figure(self, answer: Answer) -> str:
        """A percentage would be read as the chance of being right."""
        return format(
            answer.probability, ".1%" if self.calibrated and not self.unfamiliar else ".3f"
        )

    def plot(self, image: Picture, path: str | os.PathLike[str]) -> None:
        """Draw the maps over `image`, the picture that was asked about, into a file."""
        from pipeline.report.plot import draw

        draw(Path(path), picture_in(job_for(image), self.spec), self)


def picture_in(job: Job, spec: Extraction | None) -> Image.Image:
    try:
        if isinstance(given := job.source, BadImageError):
            raise given
        return picture_of(Reader().read(given) if isinstance(given, Source) else given, spec)
    except BadImageError as error:
        raise PipelineError(f"Cannot use the image {job.name}: {error}.") from None


def explanations(
    scored: Scored, model: Ensemble, examples: Examples, top: int
) -> Iterator[Explanation]:
    """The maps are those of the first model."""
    logits = scored.logits.cpu()
    frozen, spec = examples.frozen, examples.frozen.manifest.identity
    if not logits.isfinite().all():
        raise not_finite()
    probabilities = model.probabilities(logits)
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :top].tolist()
    for at, choices in enumerate(examples.choices(scored.rows)):
        question = examples.texts[examples.text_of[scored.rows[at]]]
        unscored = [choice for n, choice in enumerate(choices) if logits[at, n] < ABSENT / 2]
        if choices and len(unscored) == len(choices):
            cause = "None of the choices was a training answer, and this run cannot score others"
            yield Explanation(question, error=f"{cause}: {', '.join(unscored)[:200]}.")
            continue
        names, words = choices or frozen.vocabulary.answers, tokenize(question)
        numbers = (n for n in ranked[at] if n < len(names))
        yield Explanation(
            question,
            [Answer(answer=names[n], probability=float(probabilities[at, n])) for n in numbers],
            words,
            *_maps(scored, scored.outputs[0], model.members[0], at, len(words)),
            frozen.unknown_words(question),
            unscored,
            spec=spec if isinstance(spec, Extraction) else None,
        )


def _maps(
    scored: Scored, output: Output, model: Model, at: int, words: int
) -> tuple[NDArray | None, dict[str, NDArray] | None, NDArray | None]:
    grid, attention, by_scale, related = model.shape.grid or (-1, 1), None, None, None
    if output.attention is not None:
        attention = output.attention[at].float().cpu().numpy().reshape(grid)
        if output.relations is not None:
            image = at if model.shape.modulated else int(scored.batch.images.owner[at])
            row = output.relations[image, int(attention.argmax())]
            related = row.float().cpu().numpy().reshape(grid)
    if output.word_weights is not None:
        scales = [str(scale) for scale in model.settings.scales] or ["mean"]
        weights = output.word_weights[at, :, :words].float().cpu().numpy()
        by_scale = dict(zip(scales, weights, strict=False))
    return attention, by_scale, related
