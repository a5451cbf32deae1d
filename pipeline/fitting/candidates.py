"""Training `fit`'s candidates, and making one run of the best of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.fitting.blending import blend
from pipeline.questions.dataset import DataSet
from pipeline.runs import calibration
from pipeline.runs.answering import predict
from pipeline.runs.evaluation import voices_on
from pipeline.runs.folder import CANDIDATES, Run, write_manifest
from pipeline.runs.manifest import Average
from pipeline.runs.predictor import TrainedRun
from pipeline.runs.splits import Located, Splits
from pipeline.settings import Asked
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say, silenced
from pipeline.training.baseline import QUESTION_ONLY, blind
from pipeline.training.distributed import Ranks
from pipeline.training.messages import describe_splits
from pipeline.training.train import check_job, job_on, train_job

KINDS = {"summary": {"glimpses": False}, "glimpses": {"glimpses": True}}
SEEDS = 100  # of candidates, for each seed of `fit`
# Further seeds of the better kind, while the training questions are fewer than this.
REPEATS, FEW = 2, 30_000


class Candidate(NamedTuple):
    name: str
    accuracy: float
    loss: float
    logits: Tensor  # on a sample of val, calibrated
    temperature: float


@dataclass
class Fitting:
    path: Path
    asked: Asked
    data: DataSet
    stores: Mapping[str, FeatureStore]  # by family
    skip_missing: bool
    ranks: Ranks
    fold: tuple[int, int] = (0, 0)
    _splits: dict[str, Splits] = field(default_factory=dict)
    _credit: Tensor | None = None

    @property
    def splits(self) -> Splits:
        return next(iter(self._splits.values()))

    @property
    def held(self) -> Located:
        if self.splits.validation is None:
            raise PipelineError(
                "`fit` chooses by questions that it did not train on, and there are none. It needs "
                "questions on two pictures or more, and val must not be among the `splits`."
            )
        return self.splits.validation

    def on_fold(self, path: Path, fold: tuple[int, int]) -> "Fitting":
        return replace(self, path=path, fold=fold, _splits={}, _credit=None)

    def run(self) -> list[dict[str, Any]]:
        """Write the run. Return each candidate's score and share."""
        first = next(iter(self.stores))
        self._train(QUESTION_ONLY, first, blind(self.asked | Asked({"model": "light"})), 0)
        candidates = [each for family in self.stores for each in self._candidates(family)]
        assert self._credit is not None
        logits = torch.stack([candidate.logits for candidate in candidates])
        shares = blend(logits, self._credit)
        total, binary = (
            torch.tensordot(torch.tensor(shares), logits, 1),
            self.asked.recipe.loss == "binary",
        )
        kept = sorted(zip(shares, candidates, strict=True), key=lambda pair: -pair[0])
        average = Average(
            members={f"{CANDIDATES}/{c.name}": round(s / c.temperature, 4) for s, c in kept if s},
            temperature=calibration.temperature_for(total, self._credit, binary),
            question_only=f"{CANDIDATES}/{QUESTION_ONLY}",
        )
        write_manifest(self.path, average)
        return [
            {
                "run": str(self.path / CANDIDATES / c.name),
                "overall": c.accuracy,
                "share": round(s, 3),
            }
            for s, c in zip(shares, candidates, strict=True)
        ]

    def _candidates(self, family: str) -> list[Candidate]:
        def train(kind: str, number: int) -> Candidate:
            asked = Asked({"model": "light"} | KINDS[kind]) | self.asked.loosened()
            return self._train(f"{family}-{kind}-{number + 1}", family, asked, number)

        firsts = {kind: train(kind, 0) for kind in KINDS}
        better = min(firsts, key=lambda kind: firsts[kind].loss)
        repeats = REPEATS if len(self.splits.training.split) < FEW else 0
        return [*firsts.values(), *(train(better, number + 1) for number in range(repeats))]

    def _train(self, name: str, family: str, asked: Asked, number: int) -> Candidate:
        asked |= Asked({"seed": (self.asked.recipe.seed * SEEDS + number) % 2**63})
        path, store, device = self.path / CANDIDATES / name, self.stores[family], self.ranks.device
        job = job_on(path, asked, self.data, store, self.skip_missing, self.fold)
        is_first = not self._splits
        job = job._replace(splits=self._splits.setdefault(family, job.splits))
        if is_first:
            check_job(job, device)
            describe_splits(job.splits)
        held = self.held
        say(f"Training {name}.")
        with silenced(keep_progress=True):
            result = train_job(job, self.ranks)
        best = result["epochs"][result["best_epoch"] - 1]
        say(
            f"  val accuracy {best['val_accuracy']:.2f}, at epoch {best['epoch']} of {len(result['epochs'])}"
        )
        model, sample = TrainedRun.of(Run(path), device), calibration.sample_rows(len(held.split))
        some = held.take(sample)
        voices, rows = voices_on(model, some, [store]), calibration.sample_rows(len(sample))
        logits = predict(voices, device, keep=rows).logits
        assert logits is not None
        if self._credit is None:
            self._credit = calibration.credit(some.table, voices[0].examples, rows)
        scores = (best["val_accuracy"], best["val_loss"] or 0.0)
        return Candidate(name, *scores, logits / model.temperature, model.temperature)
