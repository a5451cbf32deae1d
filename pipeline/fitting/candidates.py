"""Training `fit`'s models, and making one run of them.

Train and val are dealt into a few parts by picture. Each kind of model is trained once for each
part, without it. So every picture is learnt from, and every question has a held-out answer, by
which the epochs, the weights and the temperature are chosen.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from torch.nn import functional

from pipeline.data.examples import cache_folders
from pipeline.data.splits import Located, Splits
from pipeline.encoders.defaults import BLIP
from pipeline.fitting.blending import blend
from pipeline.fitting.processes import affordable, shared_out
from pipeline.inference import calibration
from pipeline.inference.answering import predict
from pipeline.inference.predictor import TrainedRun
from pipeline.models.ensemble import ABSENT
from pipeline.questions import holdout
from pipeline.questions.dataset import DataSet
from pipeline.runs.folder import (
    CANDIDATES,
    MANIFEST,
    QUESTION_ONLY,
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
from pipeline.system.console import doing, say, silenced
from pipeline.training.baseline import blind
from pipeline.training.defaults import threads_for
from pipeline.training.distributed import Ranks
from pipeline.training.messages import describe_splits
from pipeline.training.start import Job, check_data
from pipeline.training.train import check_job, job_on, opened, train_job

SUMMARY, GLIMPSES = "summary", "glimpses"
LIGHT = Asked({"model": "light"})
SEEDS = 100  # of members, for each seed of `fit`
# On MANY questions or more, three parts do. On fewer than TINY, another process would take longer
# to start than to train.
PARTS, MANY, TINY = 4, 30_000, 1_000
# Glimpses take twice as long, and help only where questions ask about a picture's layout. They
# are tried on one part, and trained on all if their loss there is below this share of the other's.
CLEARLY_BETTER = 0.95


def seed_of(seed: int, number: int) -> int:
    """That of a kind's member with this number, from 0."""
    return (seed * SEEDS + number) % 2**63


class Kind(NamedTuple):
    """Models that differ only in the part that they hold out."""

    jobs: list[Job]
    temperatures: list[float]
    logits: Tensor  # calibrated, on a sample of each one's part in turn
    scores: Tensor  # what each answer would score there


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
    _first: dict[str, Path] = field(default_factory=dict)  # each family's first member
    _best: dict[Path, dict[str, Any]] = field(default_factory=dict)  # each member's best epoch

    @property
    def splits(self) -> Splits:
        return next(iter(self._splits.values()))

    @property
    def held(self) -> Located:
        assert self.splits.val is not None  # `fit` has checked
        return self.splits.val

    @property
    def learnt(self) -> Located:
        return self.splits.member(1, self.parts).learnt

    @cached_property
    def parts(self) -> int:
        """0 in a run of an earlier release, whose models all hold out val."""
        for file in (self.path / CANDIDATES).glob(f"*-[0-9]/{MANIFEST}"):
            return Run(file.parent).manifest.division.parts
        whole = self.splits.labelled
        most = holdout.most_folds(whole.images.each_key(), whole.table["group"])
        return min(most, PARTS if len(whole.split) < MANY else 3) if most > 1 else 0

    @property
    def _baseline_is_fair(self) -> bool:
        """Whether train is as much as a member learns from, and has no picture or group of val."""
        train, val, parts = self.splits.training, self.held, self.parts
        shared = {*train.images.keys} & {*val.images.keys}
        is_apart = not (shared or holdout.shared_groups(train.table, val.table))
        return not parts or (is_apart and len(train.split) >= (parts - 1) * len(val.split))

    def on_fold(self, path: Path, fold: tuple[int, int]) -> Fitting:
        return replace(self, path=path, fold=fold, _splits={}, _first={}, _best={})

    def run(self) -> list[dict[str, Any]]:
        """Write the run. Return each member's score on what it held out, and its share."""
        first, *others = self.stores
        baseline = self._job(QUESTION_ONLY, first, blind(self.asked | LIGHT), 0)
        if is_run(baseline.path):
            check_data(Run(baseline.path), baseline.splits)
        glimpses, summaries = self._jobs(first, GLIMPSES), self._jobs(first, SUMMARY)
        for job in (baseline, summaries[0], glimpses[0]):
            check_job(job, self.ranks.device)
        if self.parts:
            say(f"The labelled pictures are dealt into {self.parts} parts, to hold out in turn.")
        else:
            describe_splits(baseline.splits)
        # Only now, so that a command that is refused leaves the run as it was.
        keep_pictures(self.path, self.stores[first].index)
        self._stamp_earlier_release()
        self._train_all([glimpses[0], *summaries, baseline])  # the slowest first
        losses = [self._best[jobs[0].path]["val_loss"] or 0 for jobs in (glimpses, summaries)]
        looks = losses[0] < CLEARLY_BETTER * losses[1] or not self.parts
        kinds = [summaries, *[glimpses] * looks]
        for family in others:
            kinds += [self._jobs(family, kind) for kind in [SUMMARY, *[GLIMPSES] * looks]]
        alone = [baseline] if not self.parts else self._jobs(first, None)
        is_fair = self._baseline_is_fair
        for jobs in [*kinds[1:], *[alone] * bool(others or not is_fair)]:
            self._train_all(jobs)
        if not self.parts:  # they were all scored on val, so each has its own share
            kinds = [[job] for jobs in kinds for job in jobs]
        against = f"{CANDIDATES}/{QUESTION_ONLY}" if is_fair else self._keep_baseline(alone)
        blended = [*map(self._kind, kinds)], self._kind(alone) if others else None
        shares = self._keep(*blended, against)
        return [
            {"run": str(path), "overall": best["val_accuracy"], "share": shares.get(path, 0.0)}
            for path, best in sorted(self._best.items())
            if not path.name.startswith(QUESTION_ONLY)
        ]

    def _jobs(self, family: str, kind: str | None) -> list[Job]:
        """Without a `kind`, those that read the question alone."""
        name, asked = QUESTION_ONLY, blind(self.asked | LIGHT)
        if kind is not None:
            name = f"{self._title(family)}-{kind}"
            asked = LIGHT | Asked({"glimpses": kind == GLIMPSES}) | self.asked.loosened()
        count = self.parts or 1 + is_run(self.path / CANDIDATES / f"{name}-2")
        jobs = [self._job(f"{name}-{n + 1}", family, asked, n) for n in range(count)]
        if not self.parts:
            return jobs
        like = self._first.setdefault(family if kind else "", jobs[0].path)
        return [
            job._replace(splits=job.splits.member(part, count), like=like)
            for part, job in enumerate(jobs, 1)
        ]

    def _job(self, name: str, family: str, asked: Asked, number: int) -> Job:
        """All go by the baseline's splits, which are made once for each store."""
        asked |= Asked({"seed": seed_of(self.asked.recipe.seed, number)})
        if family not in self._splits:
            path, store = self.path / CANDIDATES / QUESTION_ONLY, self.stores[family]
            job = job_on(path, asked, self.data, store, self.skip_missing, self.fold)
            self._splits[family] = job.splits
            _ = job.splits.labelled  # before the members copy them
        return Job(self.path / CANDIDATES / name, asked, self._splits[family])

    def _title(self, family: str) -> str:
        """What its members' names begin with. Release 0.3.0 named them by the place alone."""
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

    def _keep_baseline(self, jobs: list[Job]) -> str:
        """Make one run of those that read the question alone. Return its name."""
        members = {f"../{CANDIDATES}/{job.path.name}": 1 / len(jobs) for job in jobs}
        (path := self.path / QUESTION_ONLY).mkdir(exist_ok=True)
        write_manifest(path, Blend(members=members, temperature=1.0, question_only="."))
        return path.name

    @doing("Weighing the models")
    def _keep(self, kinds: list[Kind], alone: Kind | None, baseline: str) -> dict[Path, float]:
        """Write the run's manifest. Return each member's share."""
        scores, logits = kinds[0].scores, torch.stack([kind.logits for kind in kinds])
        shares, overlap = blend(logits, scores, alone and alone.logits)
        weighted = [
            (share * (1 + overlap), kind) for share, kind in zip(shares, kinds, strict=True)
        ]
        weighted += [(-overlap, alone)] if alone else []
        total = torch.stack([weight * kind.logits for weight, kind in weighted]).sum(0)
        members = {
            f"{CANDIDATES}/{job.path.name}": round(weight / len(kind.jobs) / temperature, 4)
            for weight, kind in sorted(weighted, key=lambda pair: -pair[0])
            for job, temperature in zip(kind.jobs, kind.temperatures, strict=True)
            if weight
        }
        binary = self.asked.recipe.loss == "binary"
        temperature, closed = calibration.temperatures_for(total, scores, binary)
        blended = Blend(
            members=members,
            temperature=temperature,
            closed=closed,
            question_only=baseline,
            stamps=self._stamps(f"{CANDIDATES}/{path.name}" for path in self._best),
        )
        write_manifest(self.path, blended)
        each = zip(shares, kinds, strict=True)
        return {job.path: round(s / len(kind.jobs), 3) for s, kind in each for job in kind.jobs}

    def _train_all(self, jobs: list[Job]) -> None:
        """One model cannot keep several cores busy, so others train beside it."""
        device = self.ranks.device
        waiting = [job for job in jobs if not (is_run(job.path) and Run(job.path).is_finished())]
        count = torch.get_num_threads() // threads_for(*check_job(jobs[0], device), device)
        whole = self.splits.labelled
        count = min(count, len(waiting), 1 + affordable(len(whole.split), len(whole.images.keys)))
        if count > 1 and len(self.splits.training.split) >= TINY:
            with silenced(keep_progress=True), opened(waiting[0], self.ranks):
                pass  # that has cached the priors, which each process would otherwise compute
            with closing(shared_out(waiting, count - 1)) as own:
                for job in own:
                    self._train(job)
        for job in jobs:
            self._train(job)

    def _train(self, job: Job) -> None:
        if job.path in self._best:
            return
        with silenced(keep_progress=True):
            result = train_job(job, self.ranks)
        self._best[job.path] = best = result["epochs"][result["best_epoch"] - 1]
        say(
            f"Trained {job.path.name}: held-out accuracy {best['val_accuracy']:.2f}, "
            f"at epoch {best['epoch']} of {len(result['epochs'])}."
        )

    @doing("Weighing the models")
    def _kind(self, jobs: list[Job]) -> Kind:
        device, temperatures, logits, scores = self.ranks.device, [], [], []
        for job in jobs:
            model, held = TrainedRun(open_run(job.path), device), job.splits.validation
            assert held is not None
            some = held.take(calibration.sample_rows(len(held.split), len(jobs)))
            store, rows = job.splits.store, calibration.sample_rows(len(some.split))
            inputs = model.inputs(
                some.table, [(some.images, store, cache_folders(store, job.path))]
            )
            inputs[0].factors = np.full(len(rows), len(jobs), np.float32)  # as in the whole run
            found = predict(model.ensemble, inputs, device, keep=rows).logits
            assert found is not None
            temperatures.append(model.ensemble.temperature)
            logits.append(found.where(found <= ABSENT, found / len(jobs) / temperatures[-1]))
            scores.append(calibration.soft_scores(some.table, inputs[0], rows))
        return Kind(jobs, temperatures, _joined(logits, 2 * ABSENT), _joined(scores, 0))


def _joined(parts: list[Tensor], filler: float) -> Tensor:
    """One part may have a question with more choices than there are answers."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([functional.pad(p, (0, width - p.shape[1]), value=filler) for p in parts])
