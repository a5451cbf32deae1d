"""Making confidence mean what it says, on questions that were not trained on."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.examples import Examples
from pipeline.models.ensemble import ABSENT, closedness, probabilities
from pipeline.questions.answers import answer_class
from pipeline.scoring.accuracy import by_votes, soft_score

SAMPLE = 4096
# As if so many questions had said that no correction is needed: few cannot earn certainty.
DOUBT = 2.0
LARGEST_FACTOR, STEPS = 8.0, 7


def sample_rows(count: int, samples: int = 1) -> NDArray:
    """Fewer, for one of several `samples`."""
    return np.sort(np.random.default_rng(0).permutation(count)[: SAMPLE // samples])


def soft_scores(table: pa.Table, examples: Examples, rows: NDArray) -> Tensor:
    """What each answer, or each choice, would score on those rows: shaped like their logits."""
    answers, listed = examples.frozen.vocabulary.answers, examples.choices(rows)
    usual, scores = _places(answers), np.zeros((len(rows), max(len(answers), *map(len, listed))))
    manifest = examples.frozen.manifest
    rule = manifest.recipe.rule
    votes = by_votes(table, rule if manifest.rule_forced and rule != "auto" else None)[rows]
    for at, given in enumerate(table["answers"].take(rows).to_pylist()):
        places = _places(listed[at]) if listed[at] else usual
        for answer, matches in Counter(map(answer_class, given)).items():
            if answer in places:
                score = soft_score(np.array(matches), np.array(len(given)), votes[at])
                scores[at, places[answer]] = score
    return torch.from_numpy(scores).float()


def _places(answers: Sequence[str]) -> dict[str, int]:
    return {answer_class(answer): at for at, answer in reversed(list(enumerate(answers)))}


def temperature_for(logits: Tensor, scores: Tensor, binary: bool = False) -> float:
    """The one at which the best answer's chance best foretells its score.

    Questions that no answer fits count too, because new questions will have their like.
    """
    return _best_factor(logits, scores, lambda t: probabilities(logits, t, binary))


def temperatures_for(logits: Tensor, scores: Tensor, binary: bool) -> tuple[float, float]:
    """The temperature, and its factor for closed questions."""
    temperature = temperature_for(logits, scores, binary)
    if binary:
        return temperature, 1.0
    shares = closedness(logits)
    # Centred, so that the factor hardly moves the best temperature, and each is found alone.
    usual = float(shares.mean())
    closed = _best_factor(
        logits, scores, lambda c: (logits * c ** (usual - shares) / temperature).softmax(1)
    )
    temperature = temperature_for(logits * closed ** (usual - shares), scores)
    return round(temperature / closed**usual, 4), closed


def _best_factor(logits: Tensor, scores: Tensor, chances: Callable[[float], Tensor]) -> float:
    right = scores.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def cost(factor: float) -> float:
        sure = chances(factor).amax(1).clamp(1e-5, 1 - 1e-5)
        cross_entropy = -(right * sure.log() + (1 - right) * (1 - sure).log()).sum()
        return float(cross_entropy) + DOUBT * np.log(factor) ** 2

    return round(_least(cost)[0], 4)


def steady_loss(logits: Tensor, scores: Tensor) -> float | None:
    """The cross-entropy at its best temperature, so that mere overconfidence does not raise it."""
    scores = scores * (logits > ABSENT / 2)
    if not (possible := scores.sum(1) > 0).any():
        return None
    logits, targets = logits[possible], scores[possible] / scores[possible].sum(1, keepdim=True)
    chosen = (logits * targets).sum(1)
    return _least(lambda t: float(((logits / t).logsumexp(1) - chosen / t).mean()))[1]


def _least(cost: Callable[[float], float]) -> tuple[float, float]:
    """The temperature of the lowest cost, and that cost, by halving steps in its logarithm."""
    best, factor = (cost(1.0), 1.0), LARGEST_FACTOR
    for _ in range(STEPS):
        factor **= 0.5
        best = min(best, *((cost(t), t) for t in (best[1] * factor, best[1] / factor)))
    return best[1], best[0]
