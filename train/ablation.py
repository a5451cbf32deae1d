"""Training each variant with each seed, and comparing them."""

import hashlib
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.data.options import DataOptions
from pipeline.errors import PipelineError
from pipeline.extraction.request import Request, checked
from pipeline.inference.evaluation import Evaluation, evaluate_on
from pipeline.inference.predictor import TrainedRun
from pipeline.runs.folder import open_run
from pipeline.scoring.intervals import paired_difference
from pipeline.settings import Asked
from pipeline.system.console import say, silenced
from pipeline.system.devices import claim_device
from pipeline.system.hashes import json_hash
from pipeline.training.defaults import unused, unused_in_attention
from pipeline.training.distributed import Ranks
from pipeline.training.finetune import check_tuning, tuning_job
from pipeline.training.start import Job
from pipeline.training.train import check_job, train_job, training_job
from train.ablation_table import Row
from train.variants import Variant


class Ablation:
    """Each run is an ordinary run, so a repeated command continues where it stopped."""

    def __init__(
        self,
        folder: Path,
        questions: DataOptions,
        images: Path | None,
        split: str,
        seeds: int,
        device: str,
    ) -> None:
        self._folder, self._questions, self._images = folder, questions, images
        self._split, self._seeds, self._ranks = split, seeds, Ranks(claim_device(device))

    def run(self, variants: Sequence[Variant]) -> list[Row]:
        self._check(variants)
        rows = []
        reference: tuple[Evaluation, np.ndarray] | None = None
        for variant in variants:
            accuracies, scores = [], []
            for path, asked in self._runs(variant):
                say(f"\n{variant.name}, seed {asked.recipe.seed}")
                done = self._train(self._job(variant, path, asked))
                accuracies.append(done.overall)
                scores.append(done.scores)
            mean = np.mean(scores, 0)
            if reference is not None and not done.split.table.equals(reference[0].split.table):
                raise PipelineError(
                    f"'{variant.name}' has other '{self._split}' questions than the first."
                )
            gap = paired_difference(mean, reference[1], done.units) if reference else None
            reference = reference or (done, mean)
            row = {"variant": variant.name, "mean": statistics.mean(accuracies)}
            row["std"] = statistics.stdev(accuracies) if self._seeds > 1 else None
            row |= {"published": variant.published, "accuracies": accuracies}
            row["answer_map"] = done.split.answer_map and done.split.answer_map.name
            rows.append(
                row | dict(zip(("difference", "low", "high"), gap or [None] * 3, strict=True))
            )
        return rows

    def _check(self, variants: Sequence[Variant]) -> None:
        """Every variant's settings; then, once the stores are made, its data too."""
        idle = set.intersection(*map(_unused, variants))
        for variant in variants:
            with _naming(variant):
                if own := sorted(idle & variant.shared):
                    raise PipelineError(f"Every variant would ignore {own[0]}. Leave it out.")
                if (variant.encoder or variant.tunes) and self._images is None:
                    raise PipelineError("It needs the pictures. Name their folder with --images.")
                checked(variant.encoder)
                for path, asked in self._runs(variant):
                    if variant.tunes:
                        check_tuning(path, asked, Request.of(variant.encoder, None))
                    elif not variant.encoder:
                        self._check_data(variant, path, asked)
        for variant in variants:
            if variant.encoder and not variant.tunes:
                with _naming(variant):
                    assert self._images is not None
                    where: dict[str, Any] = {"device": str(self._ranks.device)} | variant.encoder
                    pipeline.extract(self._images, self._store(variant), **where)
                    self._check_data(variant, *self._runs(variant)[0])

    def _check_data(self, variant: Variant, path: Path, asked: Asked) -> None:
        with silenced():
            job = self._job(variant, path, asked)
            check_job(job, self._ranks.device)
            if self._split in asked.recipe.splits:
                raise PipelineError(f"'{self._split}' is trained on. Compare on another --split.")
            if not job.splits.read(self._split).split.answered:
                raise PipelineError(f"'{self._split}' has no answers. Compare on another --split.")

    def _runs(self, variant: Variant) -> list[tuple[Path, Asked]]:
        folder, first = self._folder / _folder_name(variant.name), variant.asked.recipe.seed
        seeds = range(first, first + self._seeds)
        return [(folder / f"seed-{seed}", variant.asked | Asked({"seed": seed})) for seed in seeds]

    def _store(self, variant: Variant) -> Any:
        if variant.features or not variant.encoder:
            return variant.features
        name = (
            f"{variant.encoder.get('backbone', 'resnet50')}-{json_hash(variant.encoder)[:8]}.zarr"
        )
        return str(self._folder / name)

    def _job(self, variant: Variant, path: Path, asked: Asked) -> Job:
        if not variant.tunes:
            return training_job(path, asked, self._questions, self._store(variant))
        assert self._images is not None
        request = Request.of(variant.encoder, None)
        return tuning_job(path, asked, self._questions, self._images, request, self._ranks)

    def _train(self, job: Job) -> Evaluation:
        train_job(job, self._ranks)
        model, splits = TrainedRun(run := open_run(job.path), self._ranks.device, True), job.splits
        return evaluate_on(run, model, splits.data, splits.read(self._split), [splits.store])


def _unused(variant: Variant) -> set[str]:
    """Where the store will decide the model, only the settings that no model of ours reads."""
    asked = variant.asked
    idle = unused(asked.model) | unused_in_attention(asked.attention)
    return idle if "model" in asked.given else idle - {"sentence_encoder", "glimpses"}


@contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    try:
        yield
    except PipelineError as error:
        raise PipelineError(f"Variant '{variant.name}': {error}") from None


def _folder_name(name: str) -> str:
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,60}", name):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]  # names that differ keep their own
    return f"{re.sub(r'[^a-z0-9]+', '_', name.lower())[:50]}.{digest}"
