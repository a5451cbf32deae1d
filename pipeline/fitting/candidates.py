"""Training `fit`'s candidates, and making one run of the best of them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from pipeline.data.splits import Located, Splits
from pipeline.encoders.defaults import BLIP
from pipeline.fitting.blending import blend
from pipeline.fitting.processes import in_background
from pipeline.inference import calibration
from pipeline.inference.answering import predict
from pipeline.inference.evaluation import inputs_on
from pipeline.inference.predictor import TrainedRun
from pipeline.models.ensemble import ABSENT
from pipeline.questions.dataset import DataSet
from pipeline.runs.folder import (
    CANDIDATES,
    Run,
    is_run,
    open_run,
    read_manifest,
    weights_stamp,
    write_manifest,
)
from pipeline.runs.manifest import Blend
from pipeline.runs.stores import keep_pictures
from pipeline.settings import Asked
from pipeline.store.reader import FeatureStore
from pipeline.system.console import say, silenced
from pipeline.training.baseline import QUESTION_ONLY, blind
from pipeline.training.defaults import threads_for
from pipeline.training.distributed import Ranks
from pipeline.training.messages import describe_splits
from pipeline.training.start import Job, check_data
from pipeline.training.train import check_job, job_on, opened, train_job

KINDS = {"glimpses": {"glimpses": True}, "summary": {"glimpses": False}}  # the slower one first
SEEDS = 100  # of candidates, for each seed of `fit`
# Each kind is trained twice on fewer questions than FEW. On fewer than TINY, another process
# would take longer to start than to train.
FEW, TINY = 30_000, 1_000


def seed_of(seed: int, number: int) -> int:
    """That of a kind's candidate with this number."""
    return (seed * SEEDS + number) % 2**63


class Candidate(NamedTuple):
    name: str
    accuracy: float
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
    _soft_scores: Tensor | None = None

    @property
    def splits(self) -> Splits:
        return next(iter(self._splits.values()))

    @property
    def held(self) -> Located:
        assert self.splits.validation is not None  # `fit` has checked
        return self.splits.validation

    def on_fold(self, path: Path, fold: tuple[int, int]) -> "Fitting":
        return replace(self, path=path, fold=fold, _splits={}, _soft_scores=None)

    def run(self) -> list[dict[str, Any]]:
        """Write the run. Return each candidate's score and share."""
        first, light = next(iter(self.stores)), Asked({"model": "light"})
        baseline = self._job(QUESTION_ONLY, first, blind(self.asked | light), 0)
        for name in (QUESTION_ONLY, *(f"{self._title(first)}-{kind}-1" for kind in KINDS)):
            if is_run(self.path / CANDIDATES / name):
                check_data(Run(self.path / CANDIDATES / name), baseline.splits)
        check_job(baseline, self.ranks.device)
        describe_splits(baseline.splits)
        # Only now, so that a command that is refused leaves the run as it was.
        keep_pictures(self.path, self.stores[first].index)
        self._stamp_earlier_release()
        alone, candidates = self._train(baseline), list[Candidate]()
        for family in self.stores:
            jobs = [
                self._job(
                    f"{self._title(family)}-{kind}-{n + 1}",
                    family,
                    light | Asked(own) | self.asked.loosened(),
                    n,
                )
                for kind, own in KINDS.items()
                for n in range(1 + (len(self.splits.training.split) < FEW))
            ]
            candidates += self._train_all(jobs)
        shares = self._keep(candidates, alone)
        return [
            {"run": str(self.path / CANDIDATES / c.name), "overall": c.accuracy, "share": share}
            for share, c in zip(shares, candidates, strict=True)
        ]

    def _title(self, family: str) -> str:
        """What its candidates' names begin with. Release 0.3.0 named them by the place alone."""
        title = re.sub(r"[^a-z0-9_]+", "_", getattr(self.stores[family].identity, "backbone", ""))
        is_kept = family == BLIP or any((self.path / CANDIDATES).glob(f"{family}-*"))
        return family if is_kept else title

    def _stamp_earlier_release(self) -> None:
        """Before its members train on, so that its blend is then known to be out of date."""
        old = read_manifest(self.path) if is_run(self.path) else None
        if isinstance(old, Blend) and not old.stamps:
            write_manifest(self.path, structs.replace(old, stamps=self._stamps(old.members)))

    def _stamps(self, names: Iterable[str]) -> dict[str, str]:
        return {name: weights_stamp(self.path / name) for name in names}

    def _keep(self, candidates: list[Candidate], alone: Candidate) -> list[float]:
        assert self._soft_scores is not None
        everyone = [*candidates, alone]
        logits = torch.stack([candidate.logits for candidate in everyone])
        shares, overlap = blend(
            logits[:-1], self._soft_scores, alone.logits if len(self.stores) > 1 else None
        )
        weights = [*(share * (1 + overlap) for share in shares), -overlap]
        total = torch.tensordot(torch.tensor(weights), logits, 1)
        kept = sorted(zip(weights, everyone, strict=True), key=lambda pair: -pair[0])
        binary = self.asked.recipe.loss == "binary"
        blended = Blend(
            members={f"{CANDIDATES}/{c.name}": round(w / c.temperature, 4) for w, c in kept if w},
            temperature=calibration.temperature_for(total, self._soft_scores, binary),
            question_only=f"{CANDIDATES}/{QUESTION_ONLY}",
            stamps=self._stamps(f"{CANDIDATES}/{candidate.name}" for candidate in everyone),
        )
        write_manifest(self.path, blended)
        return [round(share, 3) for share in shares]

    def _job(self, name: str, family: str, asked: Asked, number: int) -> Job:
        asked |= Asked({"seed": seed_of(self.asked.recipe.seed, number)})
        path, store = self.path / CANDIDATES / name, self.stores[family]
        job = job_on(path, asked, self.data, store, self.skip_missing, self.fold)
        return job._replace(splits=self._splits.setdefault(family, job.splits))

    def _train_all(self, jobs: list[Job]) -> list[Candidate]:
        """One model cannot keep several cores busy, so others train beside it."""
        device, done = self.ranks.device, dict[Path, Candidate]()
        waiting = [job for job in jobs if not (is_run(job.path) and Run(job.path).is_finished())]
        count = torch.get_num_threads() // threads_for(*check_job(jobs[0], device), device)
        count = min(count, len(waiting))
        if count > 1 and len(self.splits.training.split) >= TINY:
            with silenced(keep_progress=True), opened(waiting[0], self.ranks):
                pass  # that has cached the priors, which each process would otherwise compute
            with ExitStack() as stack:
                others = [
                    stack.enter_context(in_background(waiting[n::count])) for n in range(1, count)
                ]
                done = {job.path: self._train(job) for job in waiting[::count]}
                say("Waiting for the candidates on the other cores.")
                for wait in others:
                    wait()
        return [done.get(job.path) or self._train(job) for job in jobs]

    def _train(self, job: Job) -> Candidate:
        path, store, device, held = job.path, job.splits.store, self.ranks.device, self.held
        with silenced(keep_progress=True):
            result = train_job(job, self.ranks)
        best = result["epochs"][result["best_epoch"] - 1]
        say(
            f"Trained {path.name}: val accuracy {best['val_accuracy']:.2f}, "
            f"at epoch {best['epoch']} of {len(result['epochs'])}."
        )
        model, sample = TrainedRun(open_run(path), device), calibration.sample_rows(len(held.split))
        some = held.take(sample)
        inputs, rows = inputs_on(model, some, [store]), calibration.sample_rows(len(sample))
        logits = predict(model.ensemble, inputs, device, keep=rows).logits
        assert logits is not None
        if self._soft_scores is None:
            self._soft_scores = calibration.soft_scores(some.table, inputs[0], rows)
        logits = logits.where(logits <= ABSENT, logits / model.ensemble.temperature)
        return Candidate(path.name, best["val_accuracy"], logits, model.ensemble.temperature)
