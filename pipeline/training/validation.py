"""Scoring an epoch on the questions that were held out."""

from typing import Any

import numpy as np
import torch

from pipeline.data.examples import Examples
from pipeline.inference import calibration
from pipeline.inference.answering import answer_texts, predict
from pipeline.inference.evaluation import rule_for
from pipeline.models.ensemble import Ensemble
from pipeline.models.interface import Model
from pipeline.questions.table import Split
from pipeline.scoring.accuracy import summarize
from pipeline.training.distributed import Ranks

UNVALIDATED: dict[str, Any] = {"val_accuracy": None, "val_loss": None, "temperature": None}


class Validation:
    def __init__(self, split: Split, examples: Examples, ranks: Ranks) -> None:
        self._split, self._examples, self._ranks = split, examples, ranks
        self._weight = 1.0
        if parts := examples.frozen.manifest.division.parts:
            # As in the whole run, where it cannot give the answers that only these questions have.
            examples.factors, self._weight = np.full(len(split), parts, np.float32), 1 / parts
        self._sample = calibration.sample_rows(len(split))
        self._soft_scores = calibration.soft_scores(split.table, examples, self._sample)

    def score(self, model: Model) -> dict[str, Any]:
        """Each rank answers a share of the questions, and all get the same figures."""
        ranks, manifest = self._ranks, self._examples.frozen.manifest
        share = slice(ranks.rank, None, ranks.count)
        alone = Ensemble([model], [self._weight])
        found = predict(alone, [self._examples], ranks.device, share=share, keep=self._sample)
        assert found.logits is not None
        numbers = ranks.total(torch.from_numpy(found.best + 1)).numpy() - 1
        answers, logits = answer_texts(self._examples, numbers), ranks.total(found.logits)
        binary, rule = manifest.recipe.loss == "binary", rule_for(manifest, self._split)
        return {
            "val_accuracy": summarize(self._split, answers, rule)["overall"],
            "val_loss": calibration.steady_loss(logits, self._soft_scores),
            "temperature": calibration.temperature_for(logits, self._soft_scores, binary),
        }
